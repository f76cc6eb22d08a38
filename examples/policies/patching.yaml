# Patch the host and reboot it, at weekends. A driver change that is due shares the drain.
# To start: gpuguard reboot -l pool=general
apiVersion: gpuguard.io/v1alpha1
kind: GPURolloutPolicy
metadata:
  name: patching
spec:
  nodeSelector:
    matchLabels: {pool: general}
  maxUnavailable: 2
  reboot: Always
  canary: {soak: 1h}
  windows:
    - {days: [Sat], start: "02:00", end: "08:00"}
  hooks:
    afterDrain:
      timeout: 45m
      template:
        spec:
          hostPID: true
          containers:
            - name: patch
              image: registry.example.com/util-linux:2.41 # Any image with nsenter.
              command: [nsenter, --target=1, --mount, --net, --, unattended-upgrade, --verbose]
              securityContext: {privileged: true}
