"""Lines for a terminal of a given width. Whatever goes in is text: never markup, never a control sequence."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from rich.text import Text

from policy import diff
from policy.rules.verdicts import printable

Part = str | tuple[str, str]
"""Text, or text with its style."""

# Messages end their sentences with the command to run. It gets a line of its own, ready to copy.
_COMMAND = re.compile(
    r"(?:(?<=: )|(?<=; see )|(?<=, or ))"
    r"((?:kubectl |helm |echo '|gpuguard (?:status|plan|why|doctor|rollout|reboot|release|check)\b).*?)"
    r"(?:\.(?= [A-Z])|(?=, or gpuguard )|$)"
)
_EMPTY_LEAD = re.compile(r"(?:^|(?<=\.) )(?:Run|Next|See):$|; see$|^, (?=or$)")
_SHELL_WORD = re.compile(r"(?:-{1,2}[a-z-]+ (?!-))?(?:'[^']*'|\S)+")  # An option stays with its value.
_JSON_JOINT = re.compile(r'(?<=,)(?=\{?"[A-Za-z])|(?<=[:\[]\{)(?="[A-Za-z])')


class Page:
    def __init__(self, width: int = 80, *, ascii_only: bool = True) -> None:
        self.width = max(width, 40)
        self.ascii_only = ascii_only
        self.lines: list[Text] = []

    def __str__(self) -> str:
        return "\n".join(line.plain for line in self.lines)

    def gap(self) -> None:
        if self.lines and self.lines[-1].plain:
            self.lines.append(Text())

    def heading(self, title: str) -> None:
        self.gap()
        self.line((title, "bold"))

    def line(self, *parts: Part, indent: int = 0, hang: int = 2) -> None:
        """Styled parts. What does not fit goes on further lines, `hang` columns further in."""
        text = Text.assemble(*((clean(p), "") if isinstance(p, str) else (clean(p[0]), p[1]) for p in parts))
        hang = min(hang, (self.width - indent) // 2)
        wrapped = textwrap.wrap(text.plain, self.width - indent, subsequent_indent=" " * hang, break_on_hyphens=False)
        position = 0
        for number, piece in enumerate(wrapped):
            piece = piece[hang:] if number else piece
            position = text.plain.index(piece, position)
            self.lines.append(Text(" " * (indent + hang * bool(number))) + text[position : position + len(piece)])
            position += len(piece)

    def message(self, message: str, *lead: Part, indent: int = 0, hang: int = 0) -> None:
        """Prose after `lead`, with each command in it set apart."""
        for number, piece in enumerate(_COMMAND.split(clean(message))):
            if number % 2:
                self.command(piece, indent=indent + hang)
            elif not number:
                self.line(*lead, _EMPTY_LEAD.sub("", piece.strip()), indent=indent, hang=hang)
            else:
                self.line(_EMPTY_LEAD.sub("", piece.strip()), indent=indent + hang, hang=0)

    def command(self, command: str, *, indent: int = 0) -> None:
        """A long command is continued with backslashes, so that it can still be pasted."""
        for number, row in enumerate(_rows(clean(command), self.width - indent - 2)):
            self.lines.append(Text.assemble(" " * indent, ("  " if number else "$ ", "dim"), (row, "cyan")))

    def changes(self, changes: Sequence[str], *, indent: int, limit: int | None = None) -> None:
        """Field-level differences, as `diff.Change` writes them."""
        for change in changes[:limit]:
            field, _, values = change.partition(": ")
            old, arrow, new = values.partition(" -> ")
            if not arrow or indent + len(change) <= self.width:
                self.line(f"{field}: ", (old, "red"), arrow, (new, "green"), indent=indent)
                continue
            self.line(f"{field}:", indent=indent)
            self.line((f"- {old}", "red"), indent=indent + 2)
            self.line((f"+ {new}", "green"), indent=indent + 2)
        self.more(len(changes) - len(changes[:limit]), indent=indent)

    def more(self, count: int, hint: str = "", *, indent: int) -> None:
        if count > 0:
            self.line((f"and {count:,} more{hint}", "dim"), indent=indent)

    def bar(self, width: int, total: int, done: int, busy: int, failed: int, blocked: int) -> list[Part]:
        """No share that is above zero vanishes."""
        cells = [max(width * count // max(total, 1), 1) if count else 0 for count in (done, busy, failed, blocked)]
        # Rounding goes to the nodes still to come or, if there are none, to the largest share.
        cells.append(max(width - sum(cells), 1) if total > done + busy + failed + blocked or not total else 0)
        cells[cells.index(max(cells))] += width - sum(cells)
        marks, styles = "#>x!-" if self.ascii_only else "█▓▚▒░", ("green", "cyan", "red", "yellow", "dim")
        return [(mark * count, style) for mark, count, style in zip(marks, cells, styles, strict=True)]


def clean(text: str) -> str:
    return printable(str(diff.mask(text)))


def _rows(command: str, width: int) -> Iterator[str]:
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
