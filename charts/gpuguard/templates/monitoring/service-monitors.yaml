{{- $name := include "gpuguard.name" . }}
{{- $monitors := .Values.monitoring.serviceMonitors }}
{{- if $monitors.enabled }}
{{- range $component, $scheme := dict "controller" "http" "webhook" "https" }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "gpuguard.metadata" (list $ $component) | fromYaml | merge (dict "labels" (deepCopy $monitors.labels)) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuguard.selector" (list $ $component) | nindent 6 }}
  endpoints:
    - port: {{ $scheme }}
      scheme: {{ $scheme }}
      interval: {{ $monitors.interval }}
      {{- if eq $scheme "https" }}
      tlsConfig:
        {{- if $monitors.verifyCertificate }}
        serverName: {{ $name }}-webhook.{{ $.Release.Namespace }}.svc
        ca:
          secret: {name: {{ $name }}-{{ ternary "serving" "tls" $.Values.certManager.enabled }}, key: ca.crt}
        {{- else }}
        insecureSkipVerify: true
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
