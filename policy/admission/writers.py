"""Who is making a request."""

from basics import objects
from basics.objects import Obj
from policy.settings import Settings

# Kubernetes' own controllers delete DaemonSets too, and an operator may be installed beside them.
_KUBERNETES = ("kube-system:generic-garbage-collector", "kube-system:namespace-controller")


def is_operator(username: str, daemon_set: Obj, settings: Settings, own_namespace: str) -> bool:
    """Whether this is the operator that owns a DaemonSet: a service account in its namespace, and not one of ours."""
    account = username.removeprefix("system:serviceaccount:")
    ours = (f"{own_namespace}:{settings.install.name}-{part}" for part in ("controller", "release"))
    return (
        account != username
        and account.startswith(f"{objects.namespace(daemon_set)}:")
        and account not in (*_KUBERNETES, *ours)
        and objects.controller(daemon_set) is not None
    )
