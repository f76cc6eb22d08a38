"""The controller's view of the cluster, and what every reconciler works with."""
