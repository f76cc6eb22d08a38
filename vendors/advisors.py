"""Another name for `vendors.ADVISORS`."""

from vendors import ADVISORS

__all__ = ["ADVISORS"]
