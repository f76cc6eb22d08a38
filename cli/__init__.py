"""The gpuguard command."""

import basics.compat  # noqa: F401
