"""What follows up on the webhook: the audit, the probe, and the end of label holds."""
