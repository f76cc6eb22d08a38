# Generated from gpuguard/api/ by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpurolloutpolicies.gpuguard.io
spec:
  group: gpuguard.io
  scope: Cluster
  names:
    kind: GPURolloutPolicy
    plural: gpurolloutpolicies
    shortNames:
    - grp
    categories:
    - gpuguard
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Nodes
      type: integer
      jsonPath: .status.nodes
    - name: Outdated
      type: integer
      jsonPath: .status.outdated
    - name: Budget
      type: string
      jsonPath: .spec.maxUnavailable
    - name: Paused
      type: boolean
      jsonPath: .spec.paused
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.message
    schema:
      openAPIV3Schema:
        type: object
        description: How, and on which nodes, gpuguard rolls out driver changes and reboots. An empty spec is safe.
        properties:
          spec:
            type: object
            properties:
              nodeSelector:
                description: The GPU nodes that this policy applies to. If this is absent, it applies to all of them.
                type: object
                properties:
                  matchLabels:
                    description: Labels that must all be present.
                    type: object
                    additionalProperties:
                      type: string
                  matchExpressions:
                    description: Requirements that must all hold.
                    type: array
                    items:
                      type: object
                      required:
                      - key
                      - operator
                      properties:
                        key:
                          description: The label.
                          type: string
                        operator:
                          description: How it is compared.
                          type: string
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                        values:
                          description: The values for In and NotIn.
                          type: array
                          items:
                            type: string
              maxUnavailable:
                description: How many of the policy's nodes may be out of service at once, for any reason. A percentage is
                  rounded down, but never below 1.
                x-kubernetes-int-or-string: true
                default: 1
              strategy:
                description: What happens to running work. Auto waits for jobs, and moves a Deployment's replica if another
                  one is ready. WhenIdle waits for both. Evict waits for neither.
                type: string
                enum:
                - Auto
                - WhenIdle
                - Evict
              deadline:
                description: How long a node's jobs are waited for before they are evicted, counted from when the rollout
                  may begin. If this is absent, they are waited for until they end. It cannot be set with the strategy Evict,
                  which waits for no job.
                type: string
              maxWaiting:
                description: How many busy nodes may be closed to new jobs at once. They do not count against maxUnavailable.
                  Defaults to the same number.
                x-kubernetes-int-or-string: true
              reboot:
                description: Whether a driver change reboots the node. Auto never reboots for NVIDIA, and follows the DeviceConfig's
                  rebootRequired for AMD. The value Never also blocks the reboots that you request.
                type: string
                enum:
                - Auto
                - Always
                - Never
                default: Auto
              paused:
                description: While this is true, no node starts, nothing more is evicted, and no operand is replaced.
                type: boolean
                default: false
              approval:
                description: With Manual, a change to a driver, device manager or toolkit waits for `gpuguard rollout approve`.
                type: string
                enum:
                - Automatic
                - Manual
              after:
                description: The names of policies whose nodes go first. A rollout waits until their rollouts have finished.
                  It begins sooner if they have proven the change, and are waiting only for tenants' pods. An undo does not
                  wait.
                type: array
                items:
                  type: string
              imageCheck:
                description: For AMD, whether the new driver's image is pulled before the old driver is unloaded. The old
                  one could not be loaded again if the image turned out to be missing.
                type: boolean
              drain:
                description: What may be evicted, and what is waited for.
                type: object
                properties:
                  deleteEmptyDirData:
                    description: Whether pods with a disk-backed emptyDir may be evicted, which loses its contents. A memory-backed
                      emptyDir needs no consent.
                    type: boolean
                  evictOwnerless:
                    description: Whether pods that would not come back may be evicted, such as a pod with no controller, or
                      one whose Job has no retry left.
                    type: boolean
                  evictMultiNodeJobs:
                    description: Whether a pod of a job that spans nodes may be evicted, which restarts or ends the whole
                      job.
                    type: boolean
                  timeout:
                    description: How long a pod may refuse its eviction before its node returns to service. A pod that is
                      already stopping gets its whole grace period.
                    type: string
                  waitFor:
                    description: Pods that are waited for under any strategy. No other pod on their node is evicted meanwhile.
                      Pods that are marked not to be disrupted are always treated like this.
                    type: object
                    properties:
                      matchLabels:
                        description: Labels that must all be present.
                        type: object
                        additionalProperties:
                          type: string
                      matchExpressions:
                        description: Requirements that must all hold.
                        type: array
                        items:
                          type: object
                          required:
                          - key
                          - operator
                          properties:
                            key:
                              description: The label.
                              type: string
                            operator:
                              description: How it is compared.
                              type: string
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                            values:
                              description: The values for In and NotIn.
                              type: array
                              items:
                                type: string
                  waitTimeout:
                    description: How long a fenced node waits for the pods that waitFor selects, and for those marked not
                      to be disrupted. It also limits how long gpuguard waits for an evicted pod to stop.
                    type: string
                  onTimeout:
                    description: What happens when waitTimeout has passed. Skip opens the node to new work, and blocks it
                      until it is idle or you retry. Evict evicts the pods that were waited for. Fail counts the node as failed.
                    type: string
                    enum:
                    - Skip
                    - Evict
                    - Fail
                  ignore:
                    description: Pods that seem to use a GPU but hold no device open, such as a monitoring agent's. They are
                      not treated as GPU users.
                    type: object
                    properties:
                      matchLabels:
                        description: Labels that must all be present.
                        type: object
                        additionalProperties:
                          type: string
                      matchExpressions:
                        description: Requirements that must all hold.
                        type: array
                        items:
                          type: object
                          required:
                          - key
                          - operator
                          properties:
                            key:
                              description: The label.
                              type: string
                            operator:
                              description: How it is compared.
                              type: string
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                            values:
                              description: The values for In and NotIn.
                              type: array
                              items:
                                type: string
                  evictAtOnce:
                    description: Pods that are evicted without waiting, under any strategy, such as a Deployment's only replica.
                    type: object
                    properties:
                      matchLabels:
                        description: Labels that must all be present.
                        type: object
                        additionalProperties:
                          type: string
                      matchExpressions:
                        description: Requirements that must all hold.
                        type: array
                        items:
                          type: object
                          required:
                          - key
                          - operator
                          properties:
                            key:
                              description: The label.
                              type: string
                            operator:
                              description: How it is compared.
                              type: string
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                            values:
                              description: The values for In and NotIn.
                              type: array
                              items:
                                type: string
                  notice:
                    description: How long before a deadline's eviction each pod is told. Every pod gets the whole notice,
                      even if that ends after the deadline.
                    type: string
                  maxExtension:
                    description: How far past its node's deadline a job's owner may put off the eviction, with the annotation
                      `gpuguard.io/needed-until`.
                    type: string
                  leavesWhenAsked:
                    description: Pods whose eviction is allowed only after a cordon or a real attempt, so that a dry run always
                      fails. They do not keep their node from starting.
                    type: object
                    properties:
                      matchLabels:
                        description: Labels that must all be present.
                        type: object
                        additionalProperties:
                          type: string
                      matchExpressions:
                        description: Requirements that must all hold.
                        type: array
                        items:
                          type: object
                          required:
                          - key
                          - operator
                          properties:
                            key:
                              description: The label.
                              type: string
                            operator:
                              description: How it is compared.
                              type: string
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                            values:
                              description: The values for In and NotIn.
                              type: array
                              items:
                                type: string
                  steer:
                    description: Whether outdated nodes get a PreferNoSchedule taint, so that new pods prefer upgraded nodes
                      and need not move again. Nodes that Karpenter launched never get it.
                    type: boolean
              canary:
                description: If this is present, a few nodes get the change first, and must stay healthy before the others
                  start.
                type: object
                properties:
                  nodes:
                    description: The smallest number of canaries. There is also at least one for each combination of GPU model
                      and kernel.
                    type: integer
                  soak:
                    description: How long the canaries must stay healthy before other nodes start.
                    type: string
                  jobs:
                    description: The soak also lasts until this many GPU workloads have run on the canaries.
                    type: integer
                  nodeSelector:
                    description: Which of the policy's nodes may be canaries. If this is absent, any of them may.
                    type: object
                    properties:
                      matchLabels:
                        description: Labels that must all be present.
                        type: object
                        additionalProperties:
                          type: string
                      matchExpressions:
                        description: Requirements that must all hold.
                        type: array
                        items:
                          type: object
                          required:
                          - key
                          - operator
                          properties:
                            key:
                              description: The label.
                              type: string
                            operator:
                              description: How it is compared.
                              type: string
                              enum:
                              - In
                              - NotIn
                              - Exists
                              - DoesNotExist
                            values:
                              description: The values for In and NotIn.
                              type: array
                              items:
                                type: string
              topology:
                description: Limits for groups of nodes that fail together, such as zones or racks.
                type: array
                items:
                  type: object
                  required:
                  - key
                  properties:
                    key:
                      description: A node label. Nodes that have the same value for it form one domain, such as a zone or
                        a rack.
                      type: string
                    maxUnavailable:
                      description: How many nodes of one domain may be out of service at once.
                      x-kubernetes-int-or-string: true
                    together:
                      description: Whether all nodes of a domain start together, and return to service together. The policy's
                        maxUnavailable must have room for a whole domain.
                      type: boolean
              windows:
                description: The times at which nodes may start and reboot, and operands may be replaced. If there is no window,
                  that is always.
                type: array
                items:
                  type: object
                  properties:
                    days:
                      description: The days on which the window opens. If this is absent, it opens every day.
                      type: array
                      items:
                        type: string
                        enum:
                        - Mon
                        - Tue
                        - Wed
                        - Thu
                        - Fri
                        - Sat
                        - Sun
                    start:
                      description: The time of day at which the window opens.
                      type: string
                    end:
                      description: The time of day at which it closes. If this is before start, it closes on the next day.
                      type: string
                    timeZone:
                      description: The time zone of start and end, as an IANA name such as Europe/Berlin.
                      type: string
              gates:
                description: Prometheus alerts and queries that keep nodes from starting.
                type: object
                required:
                - prometheus
                properties:
                  prometheus:
                    description: The URL of the Prometheus server. While it does not answer, no node starts.
                    type: string
                  tokenSecret:
                    description: The name of a Secret in gpuguard's namespace that holds a bearer `token` for Prometheus,
                      its `ca.crt`, or both.
                    type: string
                  headers:
                    description: HTTP headers to send with each query, such as Mimir's `X-Scope-OrgID` or Thanos's `THANOS-TENANT`.
                    type: object
                    additionalProperties:
                      type: string
                  alerts:
                    description: No node starts while an alert of one of these names fires. `*` stands for any text.
                    type: array
                    items:
                      type: string
                  queries:
                    description: No node starts while one of these PromQL queries returns results.
                    type: array
                    items:
                      type: string
              hooks:
                description: Pods of your own that run on each node during its visit.
                type: object
                properties:
                  beforeDrain:
                    description: A hook that runs after the node is isolated, and before any eviction. If it fails, the node
                      returns to service, and is blocked until you retry.
                    type: object
                    required:
                    - template
                    properties:
                      template:
                        description: The template of a pod that runs on the node once in each visit, and must succeed.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      timeout:
                        description: How long the hook may take. After that it is stopped, and has failed.
                        type: string
                  afterDrain:
                    description: A hook that runs after the drain, and before the driver is unloaded or the node reboots.
                      If it fails, the node has failed.
                    type: object
                    required:
                    - template
                    properties:
                      template:
                        description: The template of a pod that runs on the node once in each visit, and must succeed.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      timeout:
                        description: How long the hook may take. After that it is stopped, and has failed.
                        type: string
              verify:
                description: A test of your own that each upgraded node must pass.
                type: object
                required:
                - template
                properties:
                  template:
                    description: The template of a pod, such as a CUDA or ROCm smoke test, that must succeed on each node
                      before the node returns to service.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
              failures:
                description: When a node has failed, and what follows.
                type: object
                properties:
                  limit:
                    description: The rollout halts once this many nodes have failed. A failed canary always halts it.
                    type: integer
                  undo:
                    description: Whether a halt undoes the change by itself, by writing the earlier driver settings back to
                      the vendor resource.
                    type: boolean
                  timeouts:
                    description: How long each stage may take before the node has failed.
                    type: object
                    properties:
                      stopOperands:
                        description: How long the operands' pods may take to stop.
                        type: string
                      unload:
                        description: How long the old driver may take to unload.
                        type: string
                      reboot:
                        description: How long the node may take to reboot.
                        type: string
                      load:
                        description: How long the new driver may take to build and load.
                        type: string
                      verify:
                        description: How long the operands may take to become ready, and your verify pod to succeed.
                        type: string
              notifications:
                description: If this is present, gpuguard posts a message when a rollout awaits approval, starts, has its
                  deadline at risk, halts or finishes.
                type: object
                properties:
                  secret:
                    description: The name of a Secret in gpuguard's namespace whose `url` key holds a Slack-compatible address
                      to post to.
                    type: string
            default: {}
          status:
            type: object
            properties:
              nodes:
                description: The GPU nodes that it selects.
                type: integer
              outdated:
                type: integer
              message:
                type: string
              history:
                type: array
                items:
                  description: Driver settings and what they produced, kept so that a later rollout can be undone.
                  type: object
                  required:
                  - owner
                  - targets
                  - settings
                  properties:
                    owner:
                      type: object
                      required:
                      - apiVersion
                      - kind
                      - name
                      properties:
                        apiVersion:
                          type: string
                        kind:
                          type: string
                        name:
                          type: string
                        namespace:
                          type: string
                    targets:
                      type: object
                      additionalProperties:
                        type: string
                    settings:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    operator:
                      description: The operator's release, where the resource tells it.
                      type: string
              origins:
                type: array
                items:
                  description: What an open rollout set out from. Its nodes stop showing that as they change, and its record
                    may be deleted.
                  type: object
                  required:
                  - rollout
                  - owner
                  - targets
                  properties:
                    rollout:
                      type: string
                    owner:
                      type: object
                      required:
                      - apiVersion
                      - kind
                      - name
                      properties:
                        apiVersion:
                          type: string
                        kind:
                          type: string
                        name:
                          type: string
                        namespace:
                          type: string
                    targets:
                      type: object
                      additionalProperties:
                        type: string
                    fromVersion:
                      type: string
                    toVersion:
                      type: string
                    changes:
                      type: array
                      items:
                        type: string
                    previousTarget:
                      type: string
                    previousTargets:
                      type: object
                      additionalProperties:
                        type: string
                    previousSettings:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    previousOperator:
                      type: string
              pins:
                type: array
                items:
                  description: The revisions of one DaemonSet, or the versions of one kernel module, that a policy's nodes
                    should run. A list of nodes has the first twelve digits of the SHA-256 of each one's UID, with spaces
                    between.
                  type: object
                  required:
                  - source
                  - uid
                  - proven
                  - joining
                  properties:
                    source:
                      type: string
                    uid:
                      type: string
                    proven:
                      description: The last revision that no open rollout has yet to prove.
                      type: string
                    joining:
                      description: What every node that is not listed gets.
                      type: string
                    nodes:
                      description: By revision, the nodes that stay on another.
                      type: object
                      additionalProperties:
                        type: string
                    ahead:
                      description: The nodes that got the newest revision without a rollout.
                      type: string
                    label:
                      description: The node label that chooses a kernel module's version.
                      type: string
                    withheld:
                      description: A module version that has failed, and is kept off joining nodes.
                      type: string
              failedToolkits:
                description: By name, the spec of each rollout whose toolkit has failed. One that is deleted is made again
                  from this.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              observedGeneration:
                type: integer
              conditions:
                type: array
                items:
                  type: object
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                  properties:
                    type:
                      type: string
                    status:
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      type: string
                    observedGeneration:
                      type: integer
        required:
        - spec
