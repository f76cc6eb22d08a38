"""The manual's `console` blocks: commands, each with the output that the page shows for it."""

import re
from typing import NamedTuple

BLOCK = re.compile(r"^```console\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"\$ (?:.*\\\n)*(?:.*<<'(?P<end>\w+)'\n(?:.*\n)*?(?P=end)|.*)\n")

# What differs from one run to the next.
VARYING = {
    "TIME": r"\d{4}-\d\d-\d\dT[\d:]{8}Z",
    "SPAN": r"\b\d+[dhms](?: ?\d+[hms])*\b",
    "-SUFFIX": r"-[bcdfghjklmnpqrstvwxz2456789]{5}\b",
    "AMOUNT": r"(?<![\d.])\d+(?:\.\d)?(?= GPU-hours| withheld)",
}


class Step(NamedTuple):
    command: str
    shown: str

    @property
    def is_refused(self):
        return self.shown.startswith("Error")

    def missing_from(self, output):
        """The first passage that is not in the output, if any. `...` parts passages, and a page may wrap them anew."""
        rest = steady(output)
        for passage in re.split(r"^\.\.\.$", self.shown, flags=re.MULTILINE):
            if wanted := steady(passage).strip():
                _, found, rest = rest.partition(f" {wanted} ")
                if not found:
                    return passage.strip("\n")
                rest = " " + rest
        return None


def steps(page):
    found = []
    for block in BLOCK.findall(page):
        for text in re.split(r"^(?=\$ )", block, flags=re.MULTILINE)[1:]:
            command = COMMAND.match(text)
            found.append(Step(command[0].removeprefix("$ "), text[command.end() :]))
    return found


def steady(text):
    for name, pattern in VARYING.items():
        text = re.sub(pattern, name, text)
    return f" {' '.join(text.split())} "
