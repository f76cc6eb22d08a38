"""The reconcilers that work outside any rollout."""
