"""Every vendor's rules. They load apart from `VENDORS`, which is all that most commands need."""

from vendors.amd import rules as amd
from vendors.nvidia import rules as nvidia

RULEBOOKS = (nvidia.RULEBOOK, amd.RULEBOOK)
