image:
  # The repository to which you pushed gpuguard's image.
  repository: gpuguard
  # The image's tag. If this is empty, it is the chart's appVersion.
  tag: ""
  # The image's digest, as `sha256:...`. If this is set, the tag is ignored.
  digest: ""
  # When the kubelet pulls the image.
  pullPolicy: IfNotPresent
# Secrets for pulling the image, each as `{name: NAME}`.
imagePullSecrets: []
# Where this chart is, as a path or a URL. gpuguard uses it in the `helm` commands that it suggests.
chartSource: charts/gpuguard

# `enforce` or `audit`. In audit mode, gpuguard reports what it would do, and changes and denies nothing.
mode: enforce
# An action (`deny`, `warn`, `audit` or `off`) for each rule whose default you want to change.
# `gpuguard rules` lists them.
rules: {}
# Pod labels and annotations that are only bookkeeping. A change to nothing but these restarts no pod.
bookkeepingKeys:
  - helm.sh/chart
  - app.kubernetes.io/version
  - chart
# Labels that mark further DaemonSets as GPU operands. A DaemonSet must carry all of them.
extraOperands: {}
# Further namespaces in which your GPU operator or its operands run. `gpuguard doctor` says when one is missing. Never
# name a team's namespace, because gpuguard trusts what it finds there.
operandNamespaces: []
# The least severe log lines that are written.
logLevel: info

labelHold:
  # Keep Node Feature Discovery's GPU labels on a node when they vanish for a moment, so that its driver keeps running.
  enabled: true
  # How long a dropped label is kept. After that, it is removed as soon as no GPU workload runs on the node.
  grace: 10m

pin:
  # Give each new driver pod the revision that its node should run, so that a recreated pod or a node that joins does
  # not get a new driver before its turn.
  enabled: true
  # While the webhook is down, have the API server refuse a new driver pod that would get ahead of its rollout.
  backstop: true

refresh:
  # Replace the outdated pods of operands that need no drain. With this off, you have to delete them yourself.
  enabled: true
  # How many nodes have their operands replaced at once.
  maxUnavailable: 1
  # How long a replaced pod has to become ready before the refresh stops.
  timeout: 10m

cleanup:
  # Delete precompiled driver DaemonSets that no node can need.
  enabled: true
  # How long a DaemonSet must have been unneeded before it is deleted.
  grace: 5m
  # How many DaemonSets may be deleted at a time.
  maxPerPass: 2

flapping:
  # How long a changed template must stay the same before anything rolls.
  settle: 15s
  # The time within which repeated changes count as flapping. An object that flaps must then stay the same for this
  # long.
  window: 10m

rollouts:
  # How many finished GPURollouts are kept for each policy.
  history: 10
  # How often gpuguard looks again at a node that could not be drained, or at a gate that is closed.
  retryBlocked: 30s

audit:
  # Scan existing objects against the rules, and check that the API server calls the webhook. This has nothing to do
  # with audit mode.
  enabled: true
  # How often the scan and that check are repeated.
  interval: 5m

hostTasks:
  # Run short-lived pods on nodes to reboot them and clear readiness files. Without them nothing reboots.
  # They run as root and reach into the host, so gpuguard's namespace needs the Pod Security level
  # `privileged`. With this off, `restricted` is enough.
  enabled: true

buildCache:
  # Keep a compiler cache on each node, so that an unchanged NVIDIA driver builds faster after a reboot.
  # Needs `hostTasks.enabled`.
  enabled: false
  # The cache's directory on the host. Only root can enter it.
  path: /var/lib/gpuguard/build-cache
  # The cache's size limit on each node, in MiB.
  maxSizeMi: 512

neighbours:
  # Further marks that show that another controller is working on a node, so that gpuguard does not start it. Write each
  # as `{owner: NAME, key: KEY}`. The key is that of a taint, a label or an annotation, and may end in `*`. Add `idle`
  # with a list of values that mean that the owner is not at work. Add `cordons: false` if the owner never cordons.
  marks: []
  # Further resource names that stand for a GPU, or for a share of one. A name may end in `*`.
  gpuResources: []
  # Whether Kueue's feature gate `TASReplaceNodeOnNodeTaints` is on, as it is by default. With `false`, gpuguard also
  # fences the nodes that several of Kueue's jobs share. That kills jobs if the gate is in fact on.
  kueueFailsClosedNodes: true

webhook:
  # How many webhook pods run. With two, one still answers during a drain or an upgrade.
  replicas: 2
  # The pods' TLS port. Private GKE clusters let the control plane reach 10250 without a firewall rule.
  port: 10250
  # What the API server does when it cannot reach the webhook. `Ignore` lets every write pass. `Fail` refuses
  # writes to GPU operands, vendor resources and policies meanwhile. Node updates always pass.
  failurePolicy: Ignore
  # How long the API server waits for an answer.
  timeoutSeconds: 5
  # How long a stopping pod keeps answering, while the API server still holds connections to it.
  shutdownDelaySeconds: 5
  # Have the API server call this address, such as `https://192.0.2.7:8443`, instead of the Service.
  url: ""
  # The webhook's requests and limits. A CPU limit would slow down every write that it checks.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  # Where the pods may run.
  nodeSelector: {}
  # Taints that the pods tolerate.
  tolerations: []
  # The pods' affinity. This replaces the default, which prefers nodes without GPUs.
  affinity: {}
  # How the pods are spread. This replaces the default, which spreads them over nodes and zones where it can.
  topologySpreadConstraints: []

controller:
  # How many controller pods run. One is the leader, and any others stand by.
  replicas: 1
  # The plain HTTP port for probes and metrics.
  port: 8080
  # How long a leader may be silent before another controller takes over.
  leaseSeconds: 15
  # The Secrets in gpuguard's namespace that a GPURolloutPolicy may name. The controller can read no others.
  readableSecrets:
    - gpuguard-notifications
    - gpuguard-prometheus
  # Let the controller bring gpuguard's CRDs up to date. With this off, no node starts until you have updated them.
  upgradeCRDs: true
  # Further environment variables, such as `HTTPS_PROXY` for notifications.
  env: []
  # The controller's requests and limits.
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 1Gi}
  # Where the controller and the uninstall Job may run.
  nodeSelector: {}
  # Further taints that they tolerate. They always tolerate a cordon and a rollout's taints.
  tolerations: []
  # The pods' affinity. This replaces the default, which prefers nodes without GPUs.
  affinity: {}

certManager:
  # Have cert-manager issue the webhook's certificate, instead of gpuguard itself.
  enabled: false
  # Your issuer, as `{kind: ClusterIssuer, name: NAME}`. It must fill in `ca.crt`. If this is empty, the chart has
  # cert-manager create a private CA.
  issuerRef: {}

monitoring:
  serviceMonitors:
    # Have the Prometheus Operator scrape the webhook and the controller.
    enabled: false
    # The labels by which your Prometheus selects ServiceMonitors, such as `{release: kube-prometheus-stack}`.
    labels: {}
    # How often to scrape. The alerts need a sample at least once a minute.
    interval: 30s
    # Verify the webhook's certificate against its CA. Prometheus then cannot scrape one that has expired.
    verifyCertificate: false
  alerts:
    # Create a PrometheusRule.
    enabled: false
    # The labels by which your Prometheus selects PrometheusRules.
    labels: {}
    # Further labels on every alert, for routing.
    alertLabels: {}
    # The names of alerts to leave out.
    disabled: []
    # Where you serve docs/runbooks.md. Each alert then links to its section.
    runbookUrl: ""
    # How long a node may stay in one stage before an alert fires. Keep it above the policy's `failures.timeouts` and
    # `drain.timeout`.
    nodeStuckMinutes: 60
    # How long a node may be closed to new work, waiting for its jobs, before an alert fires.
    nodeWaitingHours: 72
    # How long a rollout may be blocked before an alert fires.
    rolloutBlockedHours: 4
    # How close to expiry a certificate may get before an alert fires. Lower it if your issuer renews later than that.
    certificateExpiryDays: 14
  dashboard:
    # Create a ConfigMap with a Grafana dashboard.
    enabled: false
    # The labels by which Grafana's sidecar finds the ConfigMap.
    labels: {grafana_dashboard: "1"}
    # The ConfigMap's annotations, such as the one that names a folder.
    annotations: {}
    # The ConfigMap's namespace, which the sidecar must watch. If this is empty, it is gpuguard's.
    namespace: ""

uninstallHook:
  # Run `gpuguard release` before an uninstall, so that nodes and DaemonSets are handed back as they were.
  enabled: true
  # How long `gpuguard release` may take. Keep it under Helm's `--timeout`, which is five minutes by default.
  timeoutSeconds: 280

# The priority class of the webhook, the controller and the uninstall Job.
priorityClassName: ""
# Further labels on the pods of the webhook, the controller and the uninstall Job.
podLabels: {}
# Further annotations on the same pods.
podAnnotations: {}
