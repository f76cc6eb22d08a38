"""The base of models that hold messages: their commands are stored and printed beside them, as data."""

from collections.abc import Iterable
from typing import Any, Self

from pydantic import Field, model_validator

from gpuguard.api.model import Model
from gpuguard.basics import messages


class WithReasons(Model):
    commands: tuple[str, ...] = Field(default=(), exclude_if=lambda commands: not commands)
    """The commands that its message suggests. Take them from here: the message may quote what others wrote."""

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, data: Any) -> Any:
        found = _commands_in(data.values()) if isinstance(data, dict) else ()
        return data | {"commands": found} if found else data

    def model_post_init(self, _: Any, /) -> None:
        """Validation leaves plain strings, so give them their commands back."""
        if self.commands:
            self.__dict__.update({name: self._marked(value) for name, value in self if name != "commands"})

    def but(self, **fields: Any) -> Self:
        kept = self.__dict__ if self.commands else {}  # Most have none, and a pass copies thousands.
        return super().but(**fields | {"commands": _commands_in((kept | fields).values())})

    def _marked(self, value: Any) -> Any:
        if _is_texts(value):
            return tuple(map(self._marked, value))
        has_one = isinstance(value, str) and any(command in value for command in self.commands)
        return messages.Reason(value, self.commands) if has_one else value


def _commands_in(values: Iterable[Any]) -> tuple[str, ...]:
    found: list[str] = []
    for value in values:  # A pass reads thousands of slots, so this is a plain loop.
        if isinstance(value, messages.Reason):
            found += value.commands
        elif isinstance(value, tuple) and _is_texts(value):
            found += _commands_in(value)
    return tuple(dict.fromkeys(found))


def _is_texts(value: Any) -> bool:
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], str)
