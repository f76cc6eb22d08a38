{{- $account := printf "system:serviceaccount:%s:%s" .Release.Namespace (include "gpuguard.name" .) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "gpuguard.configurationMetadata" . | nindent 2 }}
webhooks:
  - name: operands.gpuguard.io
    {{- include "gpuguard.hook" (list . "/mutate") | nindent 4 }}
    failurePolicy: {{ include "gpuguard.failurePolicy" . }}
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [daemonsets], operations: [CREATE, UPDATE], scope: Namespaced}
    matchConditions:
      {{- include "gpuguard.notBeingDeleted" . | nindent 6 }}
      - name: gpu-operand
        expression: |-
          {{- include "gpuguard.ownedByVendor" "object" | nindent 10 }} ||
          object.metadata.?labels[?'app.kubernetes.io/name'].orValue('') in ['nvidia-dra-driver-gpu', 'dra-driver-nvidia-gpu']
          {{- with .Values.extraOperands }} ||
          [{{ toJson . }}].exists(wanted, wanted.all(key, object.metadata.?labels[?key] == optional.of(wanted[key])))
          {{- end }}
  {{- if .Values.labelHold.enabled }}
  - name: labels.gpuguard.io
    {{- include "gpuguard.hook" (list . "/mutate") | nindent 4 }}
    # Always: a cluster whose nodes cannot be updated cannot be repaired.
    failurePolicy: Ignore
    reinvocationPolicy: Never
    rules:
      # Heartbeats go to nodes/status and to Leases, which this leaves out.
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE], scope: Cluster}
    matchConditions:
      - name: not-gpuguard
        expression: |-
          !(request.userInfo.username in ['{{ $account }}-controller', '{{ $account }}-release'])
      - name: drops-a-feature-label
        expression: |-
          oldObject.metadata.?labels.orValue({}).exists(key,
            key.startsWith('feature.node.kubernetes.io/') && !object.metadata.?labels[?key].hasValue())
  {{- end }}
