"""The reconcilers, and the tasks they run on nodes."""

import basics.compat  # noqa: F401
