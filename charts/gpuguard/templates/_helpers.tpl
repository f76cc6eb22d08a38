{{/* The name that every object's name starts with. 52 leaves room for "-controller". */}}
{{- define "gpuguard.name" -}}
{{- $name := ternary .Release.Name (printf "%s-gpuguard" .Release.Name) (contains "gpuguard" .Release.Name) -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "gpuguard.image" -}}
{{- if .Values.image.digest -}}
{{ .Values.image.repository }}@{{ .Values.image.digest }}
{{- else -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end -}}

{{/* The next three take (list $ COMPONENT). */}}
{{- define "gpuguard.selector" -}}
app.kubernetes.io/name: gpuguard
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "gpuguard.labels" -}}
{{- $ := first . -}}
{{ include "gpuguard.selector" . }}
app.kubernetes.io/version: {{ $.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $.Release.Service }}
helm.sh/chart: {{ printf "gpuguard-%s" $.Chart.Version | replace "+" "_" | trunc 63 | quote }}
{{- end -}}

{{/* The metadata of a component's namespaced object. */}}
{{- define "gpuguard.metadata" -}}
name: {{ include "gpuguard.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "gpuguard.labels" . | nindent 2 }}
{{- end -}}

{{/* The values that the programs read, as JSON. */}}
{{- define "gpuguard.settings" -}}
{{- if and .Values.buildCache.enabled (not .Values.hostTasks.enabled) -}}
{{- fail "buildCache.enabled needs hostTasks.enabled: a host task puts the cache on each node" -}}
{{- end -}}
{{- $settings := pick .Values "mode" "bookkeepingKeys" "extraOperands" "operandNamespaces" "logLevel" "labelHold" "pin" "refresh" "cleanup" "flapping" "rollouts" "audit" "hostTasks" "buildCache" "neighbours" -}}
{{- $rules := dict -}}
{{- range $rule, $action := .Values.rules -}}
{{- /* YAML reads a bare `off` as false. */ -}}
{{- $_ := set $rules $rule ($action | default "off") -}}
{{- end -}}
{{- $pullSecrets := list -}}
{{- range .Values.imagePullSecrets -}}
{{- $pullSecrets = append $pullSecrets .name -}}
{{- end -}}
{{- $install := dict "name" (include "gpuguard.name" .) "image" (include "gpuguard.image" .) "imagePullPolicy" .Values.image.pullPolicy "imagePullSecrets" $pullSecrets -}}
{{- $install = merge $install (dict "release" .Release.Name "chart" (.Values.chartSource | default "charts/gpuguard") "version" .Chart.Version) -}}
{{- $_ := set $settings "rules" $rules -}}
{{- set $settings "install" $install | toJson -}}
{{- end -}}
