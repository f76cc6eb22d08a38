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
_EMPTY_LEAD = re.compile(r"(?:^|(?<=\.) )(?:Run|Next|See):$|; see$|^, or$")
_SHELL_WORD = re.compile(r"(?:-{1,2}[a-z-]+ (?!-))?(?:'[^']*'|\S)+")  # An option stays with its value.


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
        wrapped = textwrap.wrap(
            text.plain, self.width - indent, subsequent_indent=" " * hang, break_on_hyphens=False, tabsize=1
        )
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
        words = _SHELL_WORD.findall(clean(command))
        indent = max(min(indent, self.width - max(map(len, words), default=0) - 6), 0)
        for number, row in enumerate(_rows(words, self.width - indent - 2)):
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

    def bar(self, width: int, total: int, *shares: tuple[int, str]) -> list[Part]:
        """A bar of (count, style) shares. The first is the work done, and none that is above zero vanishes."""
        done, busy, empty = "#>-" if self.ascii_only else "█▒░"
        cells = [max(width * count // max(total, 1), 1) if count else 0 for count, _ in shares]
        cells[cells.index(max(cells))] -= max(sum(cells) - width, 0)
        parts: list[Part] = [((busy if i else done) * n, shares[i][1]) for i, n in enumerate(cells)]
        return [*parts, (empty * (width - sum(cells)), "dim")]


def clean(text: str) -> str:
    return printable(str(diff.mask(text)))


def some(names: Sequence[str], limit: int = 3) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _rows(words: list[str], width: int) -> Iterator[str]:
    row = ""
    for number, word in enumerate(words):
        if row and len(row) + len(word) + (1 if number == len(words) - 1 else 3) > width:
            yield f"{row} \\"
            row = f"  {word}"
        else:
            row = f"{row} {word}" if row else word
    yield row
