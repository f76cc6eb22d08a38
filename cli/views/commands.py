"""Shell commands in messages: setting them apart, and wrapping them so that they can still be pasted."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from basics import messages

# Words that say nothing once the command after them has a line of its own.
_EMPTY_LEAD = re.compile(r"(?:^|(?<=\.) )(?:Run|Next|See):$|; see$|^, (?=or$)")
_SHELL_WORD = re.compile(r"(?:-{1,2}[a-z-]+ (?!-))?(?:'[^']*'|\S)+")  # An option stays with its value.
_JSON_JOINT = re.compile(r'(?<=,)(?=\{?"[A-Za-z])|(?<=[:\[]\{)(?="[A-Za-z])')  # Just before a key.


class Piece(NamedTuple):
    text: str
    is_command: bool


def split(message: str) -> Iterator[Piece]:
    """Prose and commands in turn, beginning with prose, which may be empty.

    Only what the message carries as a command is one, whatever else its words look like.
    """
    known = sorted(messages.commands_of(message), key=len, reverse=True)
    pieces = re.split(rf"({'|'.join(map(re.escape, known))})(?:\.(?= ))?", message) if known else [message]
    for number, text in enumerate(pieces):
        if number % 2:
            yield Piece(text, True)
        else:
            leads_on = number + 1 < len(pieces)
            yield Piece(_EMPTY_LEAD.sub("", text.strip(" ")) if leads_on else text.strip(" "), False)


def wrap(command: str, width: int) -> Iterator[str]:
    row = ""
    for word in _SHELL_WORD.findall(command):
        first, *rest = _JSON_JOINT.split(word) if len(word) + 4 > width else [word]
        if len(row) > 4 and (rest or len(row) + len(first) + 3 > width):
            yield f"{row} \\"
            row = " "
        row = f"{row} {first}" if row else first
        for piece in rest:  # Inside quotes a line just ends, and JSON does not mind.
            if len(row) + len(piece) + 2 > width:
                yield row
                row = "    "
            row += piece
    yield row
