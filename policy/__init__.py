"""Pure decisions. Nothing here does I/O or reads a clock."""

import basics.compat  # noqa: F401
