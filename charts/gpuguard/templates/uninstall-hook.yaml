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
  backoffLimit: 1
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
{{- end }}
