{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
{{- $own := dict "namespace" (.namespace | default $.Release.Namespace) "labels" .labels "annotations" .annotations }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuguard.metadata" (list $ "dashboard") | fromYaml | merge (deepCopy $own) | toYaml | nindent 2 }}
data:
  gpuguard.json: {{ $.Files.Get "monitoring/dashboard.json" | fromJson | toJson | quote }}
{{- end }}
{{- end }}
