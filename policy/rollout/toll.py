"""What evictions have cost."""

from policy.model import Model


class Toll(Model):
    pods: int = 0
    gpu_pods: int = 0
    """Those of them that held a GPU."""
    gpu_seconds: int = 0
    """The GPUs of each, times how long it had run."""

    def __add__(self, other: "Toll") -> "Toll":
        return Toll(**{name: value + getattr(other, name) for name, value in self})

    def __sub__(self, other: "Toll") -> "Toll":
        return Toll(**{name: value - getattr(other, name) for name, value in self})
