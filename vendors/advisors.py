"""Each vendor's advisor, by the vendor's name. They load apart from `VENDORS`, which is all that the servers need."""

from vendors.advice import Advisor
from vendors.amd.advice import AmdAdvisor
from vendors.nvidia.advice import NvidiaAdvisor

ADVISORS: dict[str, Advisor] = {"nvidia": NvidiaAdvisor(), "amd": AmdAdvisor()}
