{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $alerts := . }}
{{- $open := "It is failing open: unsafe writes pass, and an operator can restart every driver at once." }}
{{- $closed := "It is failing closed: writes to GPU operands and vendor resources are refused." }}
{{- $text := $.Files.Get "monitoring/alerts.yaml"
  | replace "${NAMESPACE}" $.Release.Namespace
  | replace "${NAME}" (include "gpuguard.name" $)
  | replace "${WITHOUT_WEBHOOK}" (ternary $closed $open (eq $.Values.webhook.failurePolicy "Fail"))
  | replace "${NODE_STUCK_MINUTES}" (toString .nodeStuckMinutes)
  | replace "${NODE_WAITING_HOURS}" (toString .nodeWaitingHours)
  | replace "${ROLLOUT_BLOCKED_HOURS}" (toString .rolloutBlockedHours)
  | replace "${CERTIFICATE_EXPIRY_DAYS}" (toString .certificateExpiryDays) }}
{{- /* In audit mode every rollout is blocked, on purpose. */}}
{{- $disabled := concat .disabled (ternary (list "GpuguardRolloutBlocked") (list) (eq $.Values.mode "audit")) }}
{{- $rules := list }}
{{- range (fromYaml $text).rules }}
{{- if not (has .alert $disabled) }}
{{- $_ := mergeOverwrite .labels (dict "namespace" $.Release.Namespace) $alerts.alertLabels }}
{{- if $alerts.runbookUrl }}
{{- $_ := set .annotations "runbook_url" (printf "%s#%s" $alerts.runbookUrl (lower .alert)) }}
{{- end }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpuguard.metadata" (list $ "alerts") | fromYaml | merge (dict "labels" (deepCopy .labels)) | toYaml | nindent 2 }}
spec:
  groups:
    - name: gpuguard
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
{{- end }}
