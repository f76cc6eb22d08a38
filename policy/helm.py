"""The Helm command that changes gpuguard's own settings."""


def upgrade_gpuguard(namespace: str, setting: str | None = None) -> str:
    command = f"helm upgrade gpuguard charts/gpuguard -n {namespace} --reuse-values"
    return f"{command} --set {setting}" if setting else command
