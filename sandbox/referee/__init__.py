"""Watches a cluster and names every broken promise. It shares no logic with the controller."""

from sandbox.referee.record import Breach
from sandbox.referee.referee import PromiseBroken, Referee

__all__ = ["Breach", "PromiseBroken", "Referee"]
