"""What gpuguard knows about each GPU vendor. A new vendor is one more package, listed here."""

from vendors.amd import Amd
from vendors.base import Vendor
from vendors.nvidia import Nvidia

VENDORS: dict[str, Vendor] = {vendor.name: vendor for vendor in (Nvidia(), Amd())}
