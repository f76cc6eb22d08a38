apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "gpuguard.configurationMetadata" . | nindent 2 }}
webhooks:
  - name: rules.gpuguard.io
    {{- include "gpuguard.hook" (list . "/validate") | nindent 4 }}
    failurePolicy: {{ include "gpuguard.failurePolicy" . }}
    rules:
      - apiGroups: [nvidia.com]
        apiVersions: ["*"]
        resources: [clusterpolicies, nvidiadrivers, gpuclusters]
        operations: [CREATE, UPDATE]
        scope: "*"
      - {apiGroups: [amd.com], apiVersions: ["*"], resources: [deviceconfigs], operations: [CREATE, UPDATE], scope: "*"}
      - {apiGroups: [gpuguard.io], apiVersions: ["*"], resources: [gpurolloutpolicies], operations: [CREATE, UPDATE], scope: "*"}
    matchConditions:
      {{- include "gpuguard.notBeingDeleted" . | nindent 6 }}
  - name: deletions.gpuguard.io
    {{- include "gpuguard.hook" (list . "/validate") | nindent 4 }}
    failurePolicy: {{ include "gpuguard.failurePolicy" . }}
    rules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [daemonsets], operations: [DELETE], scope: Namespaced}
      - {apiGroups: [nvidia.com], apiVersions: ["*"], resources: [clusterpolicies, nvidiadrivers], operations: [DELETE], scope: "*"}
      - {apiGroups: [amd.com], apiVersions: ["*"], resources: [deviceconfigs], operations: [DELETE], scope: "*"}
    matchConditions:
      - name: not-garbage-collection
        expression: |-
          !(request.userInfo.username in [
            'system:kube-controller-manager',
            'system:serviceaccount:kube-system:generic-garbage-collector',
            'system:serviceaccount:kube-system:namespace-controller'])
      - name: not-being-deleted
        expression: "!has(oldObject.metadata.deletionTimestamp)"
      - name: vendor-resource-driver-device-manager-or-toolkit
        expression: |-
          request.kind.kind != 'DaemonSet' ||
          {{- include "gpuguard.ownedByVendor" "oldObject" | nindent 10 }} && (
            oldObject.metadata.?labels[?'nvidia.com/precompiled'].orValue('') == 'true' ||
            oldObject.spec.template.spec.?nodeSelector[?'feature.node.kubernetes.io/kernel-version.full'].hasValue() ||
            {{- include "gpuguard.selectsPinnedOperand" "oldObject.spec.template.spec" | nindent 12 }})
  # The revisions that the pin gives to new pods. Kubernetes' own pruning passes: revisionHistoryLimit keeps that off.
  - name: revisions.gpuguard.io
    {{- include "gpuguard.hook" (list . "/validate") | nindent 4 }}
    failurePolicy: Ignore
    rules:
      - {apiGroups: [apps], apiVersions: [v1], resources: [controllerrevisions], operations: [DELETE], scope: Namespaced}
    matchConditions:
      - name: not-by-kubernetes
        expression: |-
          !(request.userInfo.username in [
            'system:kube-controller-manager',
            'system:serviceaccount:kube-system:daemon-set-controller',
            'system:serviceaccount:kube-system:generic-garbage-collector',
            'system:serviceaccount:kube-system:namespace-controller'])
      - name: of-an-operand
        expression: |-
          oldObject.metadata.?ownerReferences.orValue([]).exists(owner,
            owner.kind == 'DaemonSet' && owner.name.startsWith('nvidia-'))
  # Kueue's first assignment of nodes to a workload. It must pass while gpuguard is down, whatever the failure policy.
  - name: assignments.gpuguard.io
    {{- include "gpuguard.hook" (list . "/validate") | nindent 4 }}
    failurePolicy: Ignore
    rules:
      - {apiGroups: [kueue.x-k8s.io], apiVersions: [v1beta2], resources: [workloads/status], operations: [UPDATE], scope: Namespaced}
    matchConditions:
      - name: admitted-with-a-topology
        expression: |-
          !oldObject.?status.?admission.hasValue() &&
          object.?status.?admission.?podSetAssignments.orValue([]).exists(each, has(each.topologyAssignment))
