# Generated from gpuguard/api/ by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpurollouts.gpuguard.io
spec:
  group: gpuguard.io
  scope: Cluster
  names:
    kind: GPURollout
    plural: gpurollouts
    shortNames:
    - gro
    categories:
    - gpuguard
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Type
      type: string
      jsonPath: .spec.type
    - name: From
      type: string
      jsonPath: .spec.fromVersion
    - name: To
      type: string
      jsonPath: .spec.toVersion
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Nodes
      type: string
      jsonPath: .status.progress
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.message
    schema:
      openAPIV3Schema:
        type: object
        description: gpuguard's record of one staged driver rollout or reboot.
        properties:
          spec:
            type: object
            required:
            - policy
            properties:
              type:
                type: string
                enum:
                - Driver
                - Reboot
                - Toolkit
              policy:
                description: The GPURolloutPolicy under which it runs.
                type: string
              vendor:
                type: string
              owner:
                description: The vendor's resource whose change is being rolled out.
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
                description: A fingerprint of each DaemonSet's template, or the version of a kernel module.
                type: object
                additionalProperties:
                  type: string
              fromVersion:
                type: string
              toVersion:
                type: string
              changes:
                description: What differs from what most nodes ran. Secret-looking values are masked.
                type: array
                items:
                  type: string
              previousTarget:
                description: The fingerprint or version that most nodes ran.
                type: string
              previousTargets:
                description: The same for each DaemonSet that changes.
                type: object
                additionalProperties:
                  type: string
              previousSettings:
                description: The driver settings that an undo writes back. Secret-looking values are masked.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              reboots:
                description: The nodes of a Reboot. With none, it takes those that have the annotation gpuguard.io/reboot-requested.
                type: array
                items:
                  description: A node that is to reboot, unless it has since this boot.
                  type: object
                  required:
                  - node
                  - bootID
                  properties:
                    node:
                      type: string
                    bootID:
                      type: string
              previousOperator:
                description: The operator release that made their pod templates, where that is known.
                type: string
              supersedes:
                type: string
              undoes:
                type: string
              undoneTargets:
                description: What the undone rollout brought. An undo takes only the nodes that run one of these.
                type: array
                items:
                  type: string
              leftBy:
                description: An undo that spared these nodes. Changing them after all needs approval.
                type: string
              repeats:
                description: A rollout of this same change that failed or was undone. Such a repeat always needs approval.
                type: string
              approved:
                description: Set by `gpuguard rollout approve`.
                type: boolean
              retries:
                description: Raised by `gpuguard rollout retry`.
                type: integer
              expedites:
                description: Added by `gpuguard rollout expedite`.
                type: array
                items:
                  type: object
                  required:
                  - by
                  - cutOff
                  - requestedAt
                  properties:
                    by:
                      description: When its nodes are to be finished.
                      type: string
                    cutOff:
                      description: From then on their jobs are no longer waited for.
                      type: string
                    requestedAt:
                      type: string
                    nodes:
                      description: The first twelve digits of the SHA-256 of each one's UID, with spaces between.
                      type: string
                    boots:
                      description: For a Reboot, a digest of each one's boot ID. A node that has rebooted since is no longer
                        covered.
                      type: string
                    isForAll:
                      description: Whether these were all the nodes that the rollout had left, and not a selection.
                      type: boolean
                    takenOverFrom:
                      description: The superseded rollout that had this order.
                      type: string
              expeditesCancelled:
                description: Raised by `gpuguard rollout expedite --cancel`.
                type: integer
              skipped:
                description: The failed nodes that `gpuguard rollout skip` has handed over. They do not count against the
                  budget.
                type: array
                items:
                  type: string
              failure:
                description: Why a toolkit has failed. It is in the spec, so that a backup keeps it.
                type: object
                required:
                - node
                - reason
                - retries
                properties:
                  commands:
                    description: 'The commands that its message suggests. Take them from here: the message may quote what
                      others wrote.'
                    type: array
                    items:
                      type: string
                  node:
                    type: string
                  reason:
                    type: string
                  retries:
                    description: It stands until the rollout's `retries` differs from this.
                    type: integer
                  containers:
                    description: A digest of the toolkit's containers, if they had changed. Every template that has them has
                      failed too.
                    type: string
              undo:
                description: Set by `gpuguard rollout undo`.
                type: boolean
              undoPatch:
                description: The merge patch that the undo made to the vendor's spec, as JSON. Secret-looking values are masked.
                type: string
              undoFrom:
                description: The UID and generation of the vendor's resource before that patch. The controller writes it to
                  no other.
                type: string
              undoRetries:
                description: What `retries` was then.
                type: integer
              outcome:
                description: Set once it has ended, so that a backup without a status keeps that.
                type: object
                required:
                - phase
                properties:
                  phase:
                    type: string
                    enum:
                    - Pending
                    - AwaitingApproval
                    - Progressing
                    - Waiting
                    - Blocked
                    - Paused
                    - Halted
                    - Complete
                    - Superseded
                    - Undone
                    - Cancelled
                  message:
                    type: string
                  progress:
                    type: string
                  total:
                    type: integer
                  updated:
                    type: integer
                  evicted:
                    type: object
                    properties:
                      pods:
                        type: integer
                      gpuPods:
                        description: Those of them that held a GPU.
                        type: integer
                      jobs:
                        description: The jobs that were killed, each once. A replica that was moved is none.
                        type: integer
                      gpuSeconds:
                        description: The GPUs of every rank of those jobs, times how long it had run.
                        type: integer
                  halt:
                    type: string
                  retries:
                    type: integer
                  openedAt:
                    type: string
                  startedAt:
                    type: string
                  finishedAt:
                    type: string
          status:
            type: object
            properties:
              commands:
                description: 'The commands that its message suggests. Take them from here: the message may quote what others
                  wrote.'
                type: array
                items:
                  type: string
              phase:
                type: string
                enum:
                - Pending
                - AwaitingApproval
                - Progressing
                - Waiting
                - Blocked
                - Paused
                - Halted
                - Complete
                - Superseded
                - Undone
                - Cancelled
              message:
                description: What it is doing or waiting for, and the command to run.
                type: string
              progress:
                type: string
              total:
                type: integer
              updated:
                type: integer
              failed:
                type: integer
              ahead:
                description: The nodes that got the change by themselves, and not from this rollout.
                type: integer
              startedAt:
                type: string
              finishedAt:
                type: string
              secondsPerNode:
                description: The mean time for which finished nodes were out.
                type: integer
              evicted:
                description: What its evictions have cost so far. `gpuguard history` has each of them.
                type: object
                properties:
                  pods:
                    type: integer
                  gpuPods:
                    description: Those of them that held a GPU.
                    type: integer
                  jobs:
                    description: The jobs that were killed, each once. A replica that was moved is none.
                    type: integer
                  gpuSeconds:
                    description: The GPUs of every rank of those jobs, times how long it had run.
                    type: integer
              evictedInFlight:
                description: The part of that which is from nodes still in flight.
                type: object
                properties:
                  pods:
                    type: integer
                  gpuPods:
                    description: Those of them that held a GPU.
                    type: integer
                  jobs:
                    description: The jobs that were killed, each once. A replica that was moved is none.
                    type: integer
                  gpuSeconds:
                    description: The GPUs of every rank of those jobs, times how long it had run.
                    type: integer
              withheld:
                description: The free GPUs on its nodes while those were fenced or in flight.
                type: object
                properties:
                  gpuSeconds:
                    description: The total at `since`.
                    type: integer
                  gpus:
                    description: The rate from then on.
                    type: integer
                  since:
                    type: string
              inFlight:
                type: array
                items:
                  description: A node's place in the budget, and the authority for what is done to it. A node can write its
                    own annotations, so its journal alone never justifies an eviction or a reboot.
                  type: object
                  required:
                  - node
                  - uid
                  - startedAt
                  properties:
                    commands:
                      description: 'The commands that its message suggests. Take them from here: the message may quote what
                        others wrote.'
                      type: array
                      items:
                        type: string
                    node:
                      type: string
                    uid:
                      type: string
                    attempt:
                      type: integer
                    reboot:
                      type: boolean
                    bootID:
                      type: string
                    gpus:
                      description: How many the node advertised when it was chosen.
                      type: integer
                    inherited:
                      description: Begun for an earlier target, or before a retry. It starts over as soon as the rollout may.
                      type: boolean
                    givenBack:
                      description: Being returned to service as it was.
                      type: boolean
                    startedAt:
                      type: string
                    stage:
                      type: string
                      enum:
                      - Preflight
                      - Isolate
                      - BeforeDrain
                      - Evict
                      - StopOperands
                      - AfterDrain
                      - Unload
                      - Reboot
                      - Load
                      - StartOperands
                      - Verify
                      - Release
                      - Failed
                    since:
                      type: string
                    message:
                      type: string
              blocked:
                description: Some of the nodes that cannot start. They are tried again.
                type: array
                items:
                  type: object
                  required:
                  - node
                  - reason
                  properties:
                    commands:
                      description: 'The commands that its message suggests. Take them from here: the message may quote what
                        others wrote.'
                      type: array
                      items:
                        type: string
                    node:
                      type: string
                    reason:
                      type: string
                    keptBy:
                      description: If a job was evicted there in vain, the namespace of the pod that stayed.
                      type: string
                    kind:
                      description: 'For a node that was passed over, the kind of its reason: HookRefused, Unknown or Other.'
                      type: string
              blockedCount:
                type: integer
              passedOver:
                description: The first of the nodes whose pods did not leave. They are tried again once idle, or on a retry.
                type: array
                items:
                  type: object
                  required:
                  - node
                  - reason
                  properties:
                    commands:
                      description: 'The commands that its message suggests. Take them from here: the message may quote what
                        others wrote.'
                      type: array
                      items:
                        type: string
                    node:
                      type: string
                    reason:
                      type: string
                    keptBy:
                      description: If a job was evicted there in vain, the namespace of the pod that stayed.
                      type: string
                    kind:
                      description: 'For a node that was passed over, the kind of its reason: HookRefused, Unknown or Other.'
                      type: string
              passedOverDigests:
                description: The others, each as the start of its name's SHA-256.
                type: array
                items:
                  type: string
              canaries:
                type: array
                items:
                  type: object
                  required:
                  - node
                  - uid
                  - group
                  properties:
                    node:
                      type: string
                    uid:
                      type: string
                    group:
                      type: string
                    finishedAt:
                      type: string
                    driver:
                      description: Identifies the driver's run, so that a restart during the soak shows.
                      type: string
                    soaked:
                      type: boolean
              canaryJobs:
                description: The GPU workloads that have run on the canaries, each as the start of a SHA-256.
                type: array
                items:
                  type: string
              relapsed:
                description: Canaries that fell ill in their soak, and were still ill at a retry. They are visited again.
                type: array
                items:
                  type: string
              lostCanaries:
                description: Canaries that were deleted during their soak. The second halts the rollout.
                type: array
                items:
                  type: string
              lost:
                description: Nodes that were deleted after their driver had been stopped. They count as failed.
                type: array
                items:
                  type: object
                  required:
                  - node
                  - reason
                  properties:
                    commands:
                      description: 'The commands that its message suggests. Take them from here: the message may quote what
                        others wrote.'
                      type: array
                      items:
                        type: string
                    node:
                      type: string
                    reason:
                      type: string
                    keptBy:
                      description: If a job was evicted there in vain, the namespace of the pod that stayed.
                      type: string
                    kind:
                      description: 'For a node that was passed over, the kind of its reason: HookRefused, Unknown or Other.'
                      type: string
              heldByWorkloads:
                description: Whether all that is left is nodes that a team's pods hold up.
                type: boolean
              owedReboots:
                description: Nodes that got the new driver but whose window closed before the reboot.
                type: array
                items:
                  description: A node that is to reboot, unless it has since this boot.
                  type: object
                  required:
                  - node
                  - bootID
                  properties:
                    node:
                      type: string
                    bootID:
                      type: string
              images:
                description: Kernel module images that are known to exist.
                type: array
                items:
                  type: string
              waiting:
                description: The nodes whose jobs are being waited for.
                type: integer
              waitingSince:
                description: When it was first free to begin.
                type: string
              deadline:
                description: The earliest of its nodes' deadlines.
                type: object
                required:
                - setting
                - at
                properties:
                  setting:
                    type: string
                  at:
                    description: The earliest time at which a job is evicted.
                    type: string
                  announced:
                    description: Whether jobs are being told. The time then comes no sooner.
                    type: boolean
                  passed:
                    type: boolean
                  since:
                    description: When its nodes fell due.
                    type: string
                  announcedAt:
                    type: string
                  nodes:
                    description: The first twelve digits of the SHA-256 of each one's UID, with spaces between.
                    type: string
              deadlines:
                description: One for each set of nodes that fell due together.
                type: array
                items:
                  type: object
                  required:
                  - setting
                  - at
                  properties:
                    setting:
                      type: string
                    at:
                      description: The earliest time at which a job is evicted.
                      type: string
                    announced:
                      description: Whether jobs are being told. The time then comes no sooner.
                      type: boolean
                    passed:
                      type: boolean
                    since:
                      description: When its nodes fell due.
                      type: string
                    announcedAt:
                      type: string
                    nodes:
                      description: The first twelve digits of the SHA-256 of each one's UID, with spaces between.
                      type: string
              hindrance:
                description: What may keep it from ever ending, and the command that would let it.
                type: string
              killedJobs:
                description: When each job was killed whose other ranks still linger, so that it is on the bill only once.
                type: object
                additionalProperties:
                  type: string
              halt:
                type: string
              retries:
                type: integer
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
