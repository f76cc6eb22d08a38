"""Simulated hosts, kubelets and vendor operators that run against a real control plane."""

from sandbox.sim.simulation import Simulation
from sandbox.sim.stages import Times
from sandbox.sim.view import Fact

__all__ = ["Fact", "Simulation", "Times"]
