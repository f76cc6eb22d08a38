{{- if .Values.uninstallHook.enabled }}
{{- $release := list . "release" -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "gpuguard.metadata" $release | nindent 2 }}
  annotations:
    helm.sh/hook: pre-delete
    # A failed Job stays, because its log names the nodes that stopped the uninstall.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  # A refusal needs a decision, not another try.
  backoffLimit: 0
  activeDeadlineSeconds: {{ .Values.uninstallHook.timeoutSeconds }}
  template:
    metadata:
      {{- include "gpuguard.podMetadata" $release | nindent 6 }}
    spec:
      {{- include "gpuguard.podSpec" $release | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{- include "gpuguard.container" $release | nindent 10 }}
          args:
            - release
            - --namespace={{ .Release.Namespace }}
            # Short of the deadline, which would delete the pod and its log.
            - --timeout={{ sub .Values.uninstallHook.timeoutSeconds 40 }}
{{- end }}
