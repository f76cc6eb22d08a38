"""The rules for this vendor's resources."""

from vendors.rules import Rule

RULES: tuple[Rule, ...] = ()
