# Generated from gpuguard/api/ by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuhistories.gpuguard.io
spec:
  group: gpuguard.io
  scope: Cluster
  names:
    kind: GPUHistory
    plural: gpuhistories
  versions:
  - name: v1alpha1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        description: One page of what rollouts did to nodes and pods. Read them with `gpuguard history`.
        properties:
          spec:
            type: object
            properties:
              visits:
                type: array
                items:
                  type: object
                  required:
                  - id
                  - node
                  - rollout
                  - startedAt
                  properties:
                    id:
                      type: string
                    node:
                      type: string
                    rollout:
                      type: string
                    rolloutUID:
                      type: string
                    attempt:
                      type: integer
                    why:
                      type: string
                    undoes:
                      type: string
                    fromVersion:
                      description: The driver that the node ran when it was taken.
                      type: string
                    toVersion:
                      description: The driver that it was to get.
                      type: string
                    rebooted:
                      type: boolean
                    startedAt:
                      type: string
                    endedAt:
                      type: string
                    outcome:
                      type: string
                      enum:
                      - InFlight
                      - Done
                      - GivenBack
                      - Failed
                      - Superseded
                      - Interrupted
                      - NotStarted
                    reason:
                      description: Why it did not end as planned.
                      type: string
                    evictions:
                      type: array
                      items:
                        type: object
                        required:
                        - id
                        - at
                        properties:
                          id:
                            description: The start of the SHA-256 of the pod's UID.
                            type: string
                          pod:
                            description: Its namespace and name. Left out once the visit's names take too much room.
                            type: string
                          job:
                            description: The job with ranks that it belonged to.
                            type: string
                          at:
                            type: string
                          gpus:
                            type: integer
                          ranSeconds:
                            description: Since its first container last started.
                            type: integer
                          result:
                            description: In rising order of certainty.
                            type: string
                            enum:
                            - Asked
                            - Stayed
                            - Presumed
                            - Evicted
                          effect:
                            description: Absent in entries from 0.2.0, where each pod with a GPU counts as killed.
                            type: string
                            enum:
                            - Killed
                            - Moved
                            - DiedWithItsJob
                            - MovedWithItsJob
                            - AlreadyDead
              decisions:
                type: array
                items:
                  type: object
                  required:
                  - action
                  - at
                  properties:
                    action:
                      type: string
                      enum:
                      - Requested
                      - Approved
                      - Retried
                      - Undone
                      - Expedited
                      - ExpediteCancelled
                      - Skipped
                    occasion:
                      description: Tells it from others of its kind in the same rollout.
                      type: string
                    detail:
                      description: The node that was skipped, or the time by which an expedited rollout was to finish.
                      type: string
                    at:
                      type: string
                    by:
                      description: The user, as the API server authenticated them. Empty if the webhook did not see the write.
                      type: string
                    rollout:
                      type: string
                    rolloutUID:
                      type: string
              forgottenUntil:
                description: The time of the newest entry that was dropped for room.
                type: string
        required:
        - spec
