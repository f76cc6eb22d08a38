{{- $controller := list . "controller" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuguard.metadata" $controller | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  selector:
    matchLabels:
      {{- include "gpuguard.selector" $controller | nindent 6 }}
  template:
    metadata:
      {{- include "gpuguard.podMetadata" $controller | nindent 6 }}
    spec:
      {{- include "gpuguard.podSpec" $controller | nindent 6 }}
      containers:
        - {{- include "gpuguard.container" $controller | nindent 10 }}
          args:
            - controller
            - --namespace={{ .Release.Namespace }}
            - --port={{ .Values.controller.port }}
            - --lease-seconds={{ .Values.controller.leaseSeconds }}
          ports:
            - {name: http, containerPort: {{ .Values.controller.port }}}
          {{- include "gpuguard.probes" "http" | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuguard.metadata" $controller | nindent 2 }}
spec:
  selector:
    {{- include "gpuguard.selector" $controller | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
