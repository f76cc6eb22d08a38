# Add these keys to Argo CD's settings: kubectl apply --server-side --field-manager gpuguard-health -f health.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: argocd-cm, namespace: argocd}
data:
  resource.customizations.health.gpuguard.io_GPURolloutPolicy: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "gpuguard has yet to see this change"}
    end
    local holds = {}
    for _, condition in ipairs(status.conditions or {}) do
      holds[condition.type] = condition.status == "True"
    end
    local health = "Suspended" -- Paused, or awaiting approval.
    if holds.Stalled then
      health = "Degraded"
    elseif holds.Ready then
      health = "Healthy"
    elseif holds.Progressing then
      health = "Progressing"
    end
    return {status = health, message = status.message}
  resource.customizations.health.gpuguard.io_GPURollout: |
    local status = obj.status or {}
    local health = {
      Pending = "Progressing", Progressing = "Progressing", Waiting = "Progressing",
      AwaitingApproval = "Suspended", Paused = "Suspended",
      Blocked = "Degraded", Halted = "Degraded",
      Complete = "Healthy", Superseded = "Healthy", Undone = "Healthy", Cancelled = "Healthy",
    }
    return {status = health[status.phase or "Pending"] or "Unknown", message = status.message}
