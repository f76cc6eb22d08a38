"""The gpuguard command."""
