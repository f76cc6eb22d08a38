{{- define "gpuguard.node-task.clusterRules" }}
{{- if .Values.hostTasks.enabled }}
# To wait, before a reboot, until no pod on the node is starting or uses a GPU.
- {apiGroups: [""], resources: [pods], verbs: [list]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
{{- end }}
{{- end }}

{{- define "gpuguard.node-task.ownRules" }}
{{- if .Values.hostTasks.enabled }}
# Means nothing outside OpenShift.
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [privileged], verbs: [use]}
{{- end }}
{{- end }}

{{- /* The account also runs image probes and smoke tests, which need no permission. */}}
{{- include "gpuguard.account" (list . "node-task") }}
