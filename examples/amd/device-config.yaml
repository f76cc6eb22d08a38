# The chart would create its own in a hook, and a change to a hook alone starts no sync.
apiVersion: amd.com/v1alpha1
kind: DeviceConfig
metadata:
  name: default
  namespace: kube-amd-gpu
  annotations:
    argocd.argoproj.io/sync-wave: "1" # After the operator.
    argocd.argoproj.io/sync-options: SkipDryRunOnMissingResource=true,Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled # Deleting it unloads every driver.
spec:
  selector:
    feature.node.kubernetes.io/amd-gpu: "true"
  driver:
    enable: true
    blacklist: true
    image: registry.example.com/amdgpu-driver
    version: "30.20.1"
    upgradePolicy:
      enable: false # gpuguard rolls the driver instead.
      rebootRequired: true
  devicePlugin:
    enableNodeLabeller: true
