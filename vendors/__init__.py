"""What gpuguard knows about each GPU vendor."""
