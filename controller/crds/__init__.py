"""Our own CRDs: what they are, and keeping the cluster's as new as we are."""
