"""Runs staged rollouts and reboots."""
