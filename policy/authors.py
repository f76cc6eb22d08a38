"""Who wrote an object's spec, and when. The watch cache drops managedFields, so pass an object from a GET."""

from typing import NamedTuple

from vendors import objects
from vendors.objects import Obj

# Adoption writes these, and nothing else in a template.
_ONLY_TOLERATIONS: Obj = {"f:spec": {"f:tolerations": {}}}


class Author(NamedTuple):
    manager: str
    at: float

    def __str__(self) -> str:
        return f"{self.manager} at {objects.timestamp(self.at)}"


def last(obj: Obj) -> Author | None:
    """The latest writer of a DaemonSet's pod template, or of any other object's spec."""
    path = ("f:spec", "f:template") if obj["kind"] == "DaemonSet" else ("f:spec",)
    authors = [
        Author(entry.get("manager", "an unnamed manager"), objects.seconds(entry.get("time")) or 0)
        for entry in objects.dig(obj, "metadata", "managedFields", default=[])
        if objects.dig(entry, "fieldsV1", *path) not in (None, _ONLY_TOLERATIONS)
    ]
    # Times are in whole seconds. Of two in one second, whoever created the object tends to be listed first.
    return max(reversed(authors), key=lambda author: author.at, default=None)
