"""Makes the names in `old_names` work, for programs that were written against an earlier release."""

import functools
import importlib
import importlib.machinery
import importlib.util
import operator
import pkgutil
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from basics.old_names import OLD_NAMES

_MODULES = {old: new for old, new in OLD_NAMES.items() if ":" not in old}
_PACKAGES = _MODULES.keys() & {old.rpartition(".")[0] for old in _MODULES}
# By the module in which a program would look for them today.
_NAMES: dict[str, dict[str, str]] = defaultdict(dict)
for _old, _new in OLD_NAMES.items():
    _module, _, _name = _old.partition(":")
    if _name:
        _NAMES[_MODULES.get(_module, _module)][_name] = _new


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> Any:
        if name not in _MODULES and name not in _NAMES:
            return None
        if name in _PACKAGES:  # Empty, and no alias: a name in the old package may be another module's in the new.
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        found = importlib.machinery.PathFinder.find_spec(name, path)
        if found and found.origin:
            found.loader = _WithOldNames(name, found.origin)
            return found
        return importlib.machinery.ModuleSpec(name, _Alias(name, "")) if name in _MODULES else None


class _Alias(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = importlib.import_module(_MODULES[self.name])


class _WithOldNames(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = self._look_up
        for old, new in _NAMES.get(self.name, {}).items():
            before, after = (re.findall(r"\w+", name) for name in (old, new.partition(":")[2]))
            if old.endswith(")"):
                vars(module)[after[0]] = _taking_either(vars(module)[after[0]], before[1], after[1])
            elif old.endswith("]"):
                _keep_length(vars(module)[after[0]], int(before[1]))
            elif "." in old:
                _rename_member(vars(module)[after[0]], before[1], after[1])

    def _look_up(self, name: str) -> Any:
        if new := _NAMES.get(self.name, {}).get(name):
            return pkgutil.resolve_name(new)
        # A package that took a module's name. Its own modules have to be imported, not looked for there.
        if self.name in _MODULES and not importlib.util.find_spec(f"{self.name}.{name}"):
            return getattr(importlib.import_module(_MODULES[self.name]), name)
        raise AttributeError(f"module {self.name!r} has no attribute {name!r}")


def _rename_member(owner: Any, old: str, new: str) -> None:
    def store(self: object, value: object) -> None:
        setattr(self, new, value)

    setattr(owner, old, property(operator.attrgetter(new), store))
    if new in getattr(owner, "__dataclass_fields__", ()):
        owner.__init__ = _taking_either(owner.__init__, old, new)


def _keep_length(owner: Any, length: int) -> None:
    """Have a named tuple unpack as it did. Its later fields go by name alone, as those of `os.stat_result` do."""

    def whole(self: Any) -> tuple[object, ...]:
        return tuple(tuple.__iter__(self))

    owner.__iter__ = lambda self: iter(whole(self)[:length])
    owner.__getitem__ = lambda self, index: whole(self)[:length][index]
    owner.__len__ = lambda self: length
    owner.__getnewargs__ = whole
    owner._make = staticmethod(lambda values: owner(*values))
    owner._replace = lambda self, **changes: owner(**dict(zip(owner._fields, whole(self), strict=True)) | changes)
    owner.__replace__ = owner._replace


def _taking_either(function: Callable[..., Any], old: str, new: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: object, **named: object) -> Any:
        if old in named:
            named[new] = named.pop(old)
        return function(*arguments, **named)

    return call


sys.meta_path.insert(0, _Finder())
