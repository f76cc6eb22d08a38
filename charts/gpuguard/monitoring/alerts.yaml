# templates/monitoring/alerts.yaml fills in each ${NAME}. docs/runbooks.md has a section for each alert.
#
# An alert keeps its identity while its cause lasts. So none is labelled with a pod, `max_over_time` bridges a change
# of leader, and a blocker, whose wording changes, is looked up for the description instead of being a label.
rules:
  - alert: GpuguardWebhookUnreachable
    expr: max(max_over_time(gpuguard_webhook_reachable{namespace="${NAMESPACE}"}[2m])) == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: The API server cannot call gpuguard's webhook.
      description: "${WITHOUT_WEBHOOK} Run: gpuguard doctor"

  - alert: GpuguardWebhookDown
    expr: |-
      absent(up{namespace="${NAMESPACE}",job="${NAME}-webhook"} == 1)
      unless on () max_over_time(gpuguard_webhook_reachable{namespace="${NAMESPACE}"}[2m]) == 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Prometheus can scrape no replica of gpuguard's webhook.
      description: "The webhook is down, or only its metrics are out of reach. Run: kubectl get pods -n ${NAMESPACE}"

  - alert: GpuguardWritesUnchecked
    expr: sum by (kind) (rate(gpuguard_admission_reviews_total{namespace="${NAMESPACE}",outcome="unchecked"}[10m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: gpuguard lets writes pass that it cannot read.
      description: >-
        Writes to {{ $labels.kind }} objects keep passing unchecked.
        Run: kubectl logs -n ${NAMESPACE} -l app.kubernetes.io/component=webhook

  - alert: GpuguardCertificateExpiring
    expr: |-
      min by (certificate) (gpuguard_certificate_expiry_timestamp_seconds{namespace="${NAMESPACE}"}) - time()
      < ${CERTIFICATE_EXPIRY_DAYS} * 86400
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: gpuguard's certificate is not being renewed.
      description: >-
        The {{ $labels.certificate }} certificate has {{ $value | humanizeDuration }} left.
        Run: kubectl logs -n ${NAMESPACE} -l app.kubernetes.io/component=webhook

  # A share of the time, since a controller in a crash loop does lead now and then.
  - alert: GpuguardNoLeader
    expr: avg_over_time((max(gpuguard_leader{namespace="${NAMESPACE}"}) or vector(0))[10m:1m]) < 0.5
    for: 10m
    labels: {severity: critical}
    annotations:
      summary: No gpuguard controller is leading.
      description: >-
        Rollouts stand still, their nodes stay out of service, and most other gpuguard alerts cannot fire.
        Run: kubectl get pods -n ${NAMESPACE}

  # Every reconciler makes a pass at least every five minutes.
  - alert: GpuguardControllerStalled
    expr: |-
      count by (reconciler) (gpuguard_reconciles_total{namespace="${NAMESPACE}"})
      unless sum by (reconciler) (rate(gpuguard_reconciles_total{namespace="${NAMESPACE}",outcome="ok"}[10m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: A part of gpuguard's controller gets nothing done.
      description: >-
        {{ $labels.reconciler }} has stopped finishing its passes.
        Run: kubectl logs -n ${NAMESPACE} -l app.kubernetes.io/component=controller

  # An object that is held up is tried again every five minutes.
  - alert: GpuguardInternalErrors
    expr: sum(rate(gpuguard_internal_errors_total{namespace="${NAMESPACE}"}[10m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: A bug in gpuguard keeps holding up an object.
      description: "The rest of the fleet goes on. Run: kubectl get events -A --field-selector reason=InternalError"

  - alert: GpuguardRolloutHalted
    expr: max by (policy, rollout) (max_over_time(gpuguard_rollout_phase{namespace="${NAMESPACE}",phase="Halted"}[2m]))
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: A GPU rollout has halted.
      description: >-
        GPURollout {{ $labels.rollout }} has halted
        {{- with printf `gpuguard_rollout_stalled_timestamp_seconds{namespace="${NAMESPACE}",rollout=%q}` $labels.rollout | query }}:
        {{ . | first | label "blocker" }}{{ end }}

  - alert: GpuguardRolloutBlocked
    expr: |-
      time() - max by (policy, rollout) (max_over_time(gpuguard_rollout_stalled_timestamp_seconds{namespace="${NAMESPACE}"}[2m]))
      > ${ROLLOUT_BLOCKED_HOURS} * 3600
      and on (rollout) max_over_time(gpuguard_rollout_phase{namespace="${NAMESPACE}",phase="Blocked"}[2m])
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: A GPU rollout can start no node.
      description: >-
        GPURollout {{ $labels.rollout }} has been blocked for {{ $value | humanizeDuration }}
        {{- with printf `gpuguard_rollout_stalled_timestamp_seconds{namespace="${NAMESPACE}",rollout=%q}` $labels.rollout | query }}:
        {{ . | first | label "blocker" }}{{ end }}

  - alert: GpuguardAwaitingApproval
    expr: max by (policy, rollout) (max_over_time(gpuguard_rollout_phase{namespace="${NAMESPACE}",phase="AwaitingApproval"}[2m]))
    for: 4h
    labels: {severity: info}
    annotations:
      summary: A GPU rollout waits for approval.
      description: "Nothing starts until someone runs: gpuguard rollout approve {{ $labels.rollout }}"

  - alert: GpuguardDeadlineAtRisk
    expr: max by (policy, rollout) (max_over_time(gpuguard_rollout_deadline_at_risk{namespace="${NAMESPACE}"}[2m]))
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: A GPU rollout is set to miss its deadline.
      description: "GPURollout {{ $labels.rollout }} has nodes that will not be done in time. Run: gpuguard status"

  - alert: GpuguardGateFailing
    expr: sum(rate(gpuguard_gate_checks_total{namespace="${NAMESPACE}",outcome="failed"}[10m])) > 0
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: A GPU rollout waits at a gate that cannot open.
      description: "The gate's Prometheus gives no usable answer. Run: gpuguard status"

  - alert: GpuguardNodeStuck
    expr: |-
      time() - max by (rollout, node, stage) (
        max_over_time(gpuguard_node_stage_timestamp_seconds{namespace="${NAMESPACE}",awaiting_jobs="false"}[2m])
      ) > ${NODE_STUCK_MINUTES} * 60
      unless on (rollout) max_over_time(gpuguard_rollout_phase{namespace="${NAMESPACE}",phase="Halted"}[2m])
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: A GPU node is out of service and not moving.
      description: >-
        {{ $labels.node }} has been in stage {{ $labels.stage }} for {{ $value | humanizeDuration }}
        {{- with printf `gpuguard_node_stage_timestamp_seconds{namespace="${NAMESPACE}",node=%q,blocker!=""}` $labels.node | query }}:
        {{ . | first | label "blocker" }}{{ end }}. Run: gpuguard why {{ $labels.node }}

  - alert: GpuguardNodeWaiting
    expr: |-
      time() - max by (rollout, node) (
        max_over_time(gpuguard_node_stage_timestamp_seconds{namespace="${NAMESPACE}",awaiting_jobs="true"}[2m])
      ) > ${NODE_WAITING_HOURS} * 3600
    for: 5m
    labels: {severity: info}
    annotations:
      summary: An isolated GPU node has long been waiting for jobs to finish.
      description: >-
        {{ $labels.node }} has taken no new work for {{ $value | humanizeDuration }}
        {{- with printf `gpuguard_node_stage_timestamp_seconds{namespace="${NAMESPACE}",node=%q,blocker!=""}` $labels.node | query }}:
        {{ . | first | label "blocker" }}{{ end }}. Run: gpuguard why {{ $labels.node }}

  - alert: GpuguardNodesOrphaned
    expr: max(max_over_time(gpuguard_orphaned_nodes{namespace="${NAMESPACE}"}[2m])) > 0
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: GPU nodes are marked as in flight, but no rollout has them.
      description: "Nodes that gpuguard could not return to service: {{ $value }}. Run: gpuguard status"

  - alert: GpuguardProblemFound
    # Those that are left out have alerts of their own.
    expr: |-
      max by (finding) (max_over_time(gpuguard_findings{
        namespace="${NAMESPACE}",level="problem",finding!~"RolloutStalled|NodeFailed|StrayJournal|RefreshStopped|Flapping|WebhookDown"
      }[2m])) > 0
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: Something is broken or unprotected in the GPU fleet.
      description: "gpuguard has found {{ $labels.finding }}. Run: gpuguard doctor"

  - alert: GpuguardRefreshStopped
    expr: max(max_over_time(gpuguard_refresh_stopped{namespace="${NAMESPACE}"}[2m])) == 1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: A replaced GPU operand does not become ready.
      description: "gpuguard replaces no more operand pods until it does. Run: gpuguard status"

  - alert: GpuguardDriversRestarting
    expr: sum by (vendor, cause) (increase(gpuguard_driver_restarts_total{namespace="${NAMESPACE}",cause!~"change|reboot"}[30m])) >= 3
    for: 1m
    labels: {severity: warning}
    annotations:
      summary: GPU drivers restart without a change or a reboot.
      description: >-
        About {{ $value | printf "%.0f" }} {{ $labels.vendor }} drivers restarted in 30 minutes ({{ $labels.cause }}).
        Run: kubectl get events -A --field-selector reason=DriverRestarted

  - alert: GpuguardFlapping
    expr: max(max_over_time(gpuguard_flapping_objects{namespace="${NAMESPACE}"}[2m])) > 0
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: A GPU operand or vendor resource keeps changing back and forth.
      description: "gpuguard rolls nothing out from it meanwhile. Run: gpuguard status"

  - alert: GpuguardHandoverStalled
    expr: max(max_over_time(gpuguard_stalled_handovers{namespace="${NAMESPACE}"}[2m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: An upgraded GPU operator has not taken over.
      description: "gpuguard rolls nothing out for that vendor meanwhile. Run: gpuguard status"

  - alert: GpuguardUnsafeConfiguration
    expr: |-
      max by (rule, kind, object_namespace, object_name) (
        max_over_time(gpuguard_audit_violations{namespace="${NAMESPACE}",action="deny"}[2m])
      )
    for: 1h
    labels: {severity: warning}
    annotations:
      summary: An existing object has a setting that gpuguard would deny.
      description: "{{ $labels.kind }} {{ $labels.object_name }} breaks a rule. Run: gpuguard rules {{ $labels.rule }}"

  - alert: GpuguardChangePending
    expr: max(max_over_time(gpuguard_pending_nodes{namespace="${NAMESPACE}"}[2m])) > 0
    for: 6h
    labels: {severity: info}
    annotations:
      summary: Nothing is going to roll out a GPU driver change.
      description: "Nodes that would take it, unstaged, when their driver next restarts: {{ $value }}. Run: gpuguard status"
