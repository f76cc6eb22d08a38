"""The rules for ClusterPolicy, NVIDIADriver and GPUCluster."""

from vendors.nvidia.rules import driver, upgrader, values
from vendors.rules import Rulebook

RULES = (*upgrader.RULES, *driver.RULES)
RULEBOOK = Rulebook(RULES, values.owns, values.render)
