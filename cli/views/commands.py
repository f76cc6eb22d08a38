"""Shell commands in messages: finding them, and wrapping them so that they can still be pasted."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_COMMAND = re.compile(
    r"""
    (?: (?<=:[ ]) | (?<=;[ ]see[ ]) | (?<=,[ ]or[ ]) )     # What leads up to one.
    ( (?: kubectl[ ] | helm[ ] | echo[ ]' | gpuguard[ ](?:status|plan|why|doctor|rollout|reboot|release|check)\b ) .*? )
    (?: \.(?=[ ][A-Z]) | (?=,[ ]or[ ]gpuguard[ ]) | $ )    # The end of its sentence, or an alternative.
    """,
    re.VERBOSE,
)
# Words that say nothing once the command after them has a line of its own.
_EMPTY_LEAD = re.compile(r"(?:^|(?<=\.) )(?:Run|Next|See):$|; see$|^, (?=or$)")
_SHELL_WORD = re.compile(r"(?:-{1,2}[a-z-]+ (?!-))?(?:'[^']*'|\S)+")  # An option stays with its value.
_JSON_JOINT = re.compile(r'(?<=,)(?=\{?"[A-Za-z])|(?<=[:\[]\{)(?="[A-Za-z])')  # Just before a key.


class Piece(NamedTuple):
    text: str
    is_command: bool


def split(message: str) -> Iterator[Piece]:
    """Prose and commands in turn, beginning with prose, which may be empty."""
    for number, text in enumerate(_COMMAND.split(message)):
        yield Piece(text, True) if number % 2 else Piece(_EMPTY_LEAD.sub("", text.strip()), False)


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
