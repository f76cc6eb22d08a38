{{- $name := include "gpuguard.name" . -}}
{{- if not .Values.certManager.enabled }}
# The webhook fills this in. It is rendered empty so that an upgrade leaves it alone and an uninstall removes it.
apiVersion: v1
kind: Secret
metadata:
  {{- include "gpuguard.metadata" (list . "tls") | nindent 2 }}
type: Opaque
{{- else }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpuguard.metadata" (list . "serving") | nindent 2 }}
spec:
  secretName: {{ $name }}-serving
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  usages: [digital signature, server auth]
  {{- $host := (urlParse .Values.webhook.url).hostname }}
  {{- $isAddress := regexMatch "^[0-9.]+$|:" $host }}
  dnsNames:
    - {{ $name }}-webhook.{{ .Release.Namespace }}.svc
    {{- if and $host (not $isAddress) }}
    - {{ $host | quote }}
    {{- end }}
  {{- if $isAddress }}
  ipAddresses: [{{ $host | quote }}]
  {{- end }}
  issuerRef:
    {{- .Values.certManager.issuerRef | default (dict "name" (printf "%s-ca" $name)) | toYaml | nindent 4 }}
{{- if not .Values.certManager.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpuguard.metadata" (list . "root") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpuguard.metadata" (list . "ca") | nindent 2 }}
spec:
  isCA: true
  commonName: {{ $name }}-ca
  secretName: {{ $name }}-ca
  duration: 87600h
  # A renewed CA keeps its key, so that it still vouches for the certificate being served.
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  issuerRef: {name: {{ $name }}-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpuguard.metadata" (list . "ca") | nindent 2 }}
spec:
  ca: {secretName: {{ $name }}-ca}
{{- end }}
{{- end }}
