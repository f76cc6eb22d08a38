{{- $webhook := list . "webhook" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuguard.metadata" $webhook | nindent 2 }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "gpuguard.selector" $webhook | nindent 6 }}
  template:
    metadata:
      {{- include "gpuguard.podMetadata" $webhook | nindent 6 }}
    spec:
      {{- include "gpuguard.podSpec" $webhook | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.webhook.shutdownDelaySeconds 25 }}
      topologySpreadConstraints:
        {{- with .Values.webhook.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "gpuguard.selector" $webhook | nindent 14 }}
        {{- end }}
        {{- end }}
      containers:
        - {{- include "gpuguard.container" $webhook | nindent 10 }}
          args:
            - webhook
            - --namespace={{ .Release.Namespace }}
            - --port={{ .Values.webhook.port }}
            - --shutdown-delay={{ .Values.webhook.shutdownDelaySeconds }}
            {{- if .Values.certManager.enabled }}
            - --tls-cert=/etc/gpuguard/tls/tls.crt
            - --tls-key=/etc/gpuguard/tls/tls.key
            {{- else if .Values.webhook.url }}
            - {{ printf "--tls-host=%s" (urlParse .Values.webhook.url).hostname | quote }}
            {{- end }}
          ports:
            - {name: https, containerPort: {{ .Values.webhook.port }}}
          {{- include "gpuguard.probes" "https" | nindent 10 }}
      {{- if .Values.certManager.enabled }}
          volumeMounts:
            - {name: tls, mountPath: /etc/gpuguard/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ include "gpuguard.name" . }}-serving}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuguard.metadata" $webhook | nindent 2 }}
spec:
  selector:
    {{- include "gpuguard.selector" $webhook | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gpuguard.metadata" $webhook | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gpuguard.selector" $webhook | nindent 6 }}
