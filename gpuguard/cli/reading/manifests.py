"""Reading manifests as people save them: YAML or JSON, in any common encoding, within fixed limits."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from gpuguard.basics import fields
from gpuguard.cli.reading import programs, trees
from gpuguard.cli.reading.trees import Tree

STDIN = "-"
MAX_BYTES = 8 * 2**20  # The API server takes 3 MiB in one object.

_SUFFIXES = (".yaml", ".yml", ".json")
_SNIFFED_BYTES = 4096
_STATEMENT = re.compile(r"[=(]|\s")
_FILLED_IN_BY_COMMENT = re.compile(r"^( *(?:- +)?[\w./-]+:) +#@ .*", re.MULTILINE)  # As by ytt. YAML reads a null.
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")
_HINTS = (
    (r"{{", "if this is a Helm template, check the output of `helm template`"),
    (r"^ *\t", "indent with spaces, not tabs"),
    (r"^```", "remove the ``` lines around it"),
    (r"[\xa0\ufffd]", "replace the no-break spaces here with plain ones"),
    (r"^ *(//|/\*)", "remove the comment, which neither JSON nor YAML writes this way"),
)


class Unreadable(Exception):
    def __init__(self, file: str, problem: str, line: int | None = None) -> None:
        super().__init__(f"{file}:{line}: {problem}" if line else f"{file}: {problem}")
        self.file, self.problem, self.line = file, problem, line


class Program(NamedTuple):
    """A file in another language that sets up an operator."""

    file: str
    line: int
    advice: str


@dataclass(frozen=True)
class Document:
    file: str
    tree: Tree
    texts: dict[fields.Path, Tree] = field(default_factory=dict, compare=False)
    """The strings in it that were read as YAML or JSON in their turn."""

    @property
    def obj(self) -> dict[str, Any]:
        found: dict[str, Any] = self.tree.value
        return found

    def line(self, path: fields.Path = ()) -> int:
        """The line of a field or, if the file does not set it, of its nearest parent."""
        tree, above, is_mapped = self.tree, 0, True
        line = tree.line
        for length, step in enumerate(path):
            if isinstance(tree.value, str) and path[:length] in self.texts:
                tree, above, is_mapped = self.texts[path[:length]], line, is_mapped and tree.is_block
            if step not in tree.children:
                break
            tree = tree.children[step]
            line = above + tree.line if is_mapped else line
        return line


def files(name: str) -> list[str]:
    """The name itself or, for a directory, the manifests in and below it."""
    return [file for file in _files_below(name) if _is_data(file)] if _is_directory(name) else [name]


def programs_in(name: str, then: str = "gpuguard check") -> list[Program]:
    """What `files` passes over in a directory, though it sets up an operator."""
    others = [file for file in _files_below(name) if not _is_data(file)] if _is_directory(name) else []
    found = []
    for file in filter(programs.may_be_program, others):
        with contextlib.suppress(OSError), Path(file).open("rb") as stream:
            if "\0" in _text(stream.read(_SNIFFED_BYTES)):
                continue
            stream.seek(0)
            text = _text(stream.read(MAX_BYTES))
            if line := programs.line_that_installs(text):
                found.append(Program(file, line, programs.not_judged(file, text, then)))
    return found


def shown(name: str) -> str:
    return "<stdin>" if name == STDIN else name


def read(name: str) -> list[Document]:
    """The objects in a file, or on standard input for `-`. A List gives its items."""
    try:
        if name == STDIN:
            return parse(shown(name), sys.stdin.buffer.read(MAX_BYTES + 1))
        with Path(name).open("rb") as stream:
            return parse(name, stream.read(MAX_BYTES + 1))
    except OSError as error:
        raise Unreadable(name, (error.strerror or str(error)).lower()) from error


def read_all(names: Iterable[str]) -> list[Document]:
    """The objects in files and directories. Stops at the first file that is unreadable."""
    return [document for name in names for file in files(name) for document in read(file)]


def parse(file: str, data: bytes) -> list[Document]:
    if len(data) > MAX_BYTES:
        raise Unreadable(file, f"larger than {MAX_BYTES // 2**20} MiB; split it")
    text = _text(data)
    try:
        documents = [Document(file, tree) for root in trees_in(text, trees.Budget()) for tree in _objects(root)]
    except trees.Refused as error:
        if not _is_manifest(file) and file != shown(STDIN):
            _refuse_program(file, text)
        raise Unreadable(file, str(error), error.line) from error
    # Almost any text is valid YAML: one long string, or a mapping whose keys are whole statements.
    if not _is_manifest(file) and all(_STATEMENT.search(key) for each in documents for key in list(each.obj)[:1]):
        _refuse_program(file, text)
    return documents


def _refuse_program(file: str, text: str) -> None:
    if line := programs.line_that_installs(text):
        raise Unreadable(file, programs.not_judged(file, text, "gpuguard check"), line)


def _is_manifest(file: str) -> bool:
    return file.lower().endswith(_SUFFIXES)


def _is_data(file: str) -> bool:
    """A chart's template is named like a manifest, and is a program unless it happens to be valid YAML."""
    if not _is_manifest(file):
        return False
    folders = (folder for folder in Path(file).absolute().parents if folder.name == "templates")
    if any(folder.with_name("Chart.yaml").exists() for folder in folders):
        try:
            read(file)
        except Unreadable:
            return False
    return True


def _is_directory(name: str) -> bool:
    return name != STDIN and os.path.isdir(name)  # noqa: PTH112  # Path.is_dir raises on a name that is too long.


def _files_below(directory: str) -> list[str]:
    """All but hidden files, and the packages that a program has installed beside it."""
    found: list[Path] = []
    for folder, folders, names in os.walk(directory):
        if "pyvenv.cfg" in names and folder != directory:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".") and name != "node_modules"]
        found += (Path(folder, name) for name in names if not name.startswith("."))
    return sorted(file for file in map(str, found) if os.path.isfile(file))  # noqa: PTH113  # Nor does this raise.


def _text(data: bytes) -> str:
    text = data.decode(json.detect_encoding(data), errors="replace")  # All that the rules read is ASCII.
    # Joining files leaves byte order marks inside, and old tools pad the end.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\0\x1a")


def trees_in(text: str, budget: trees.Budget) -> list[Tree]:
    as_json = None
    if re.match(r"\s*(\[|{(?!{))", text):
        try:
            return trees.of_json(text, budget)
        except json.JSONDecodeError as error:  # It may still be YAML in flow style.
            problem = error.msg.removesuffix(" at").lower() + _hint(text, error.lineno)
            as_json = trees.Refused(f"not valid JSON: {problem}", error.lineno)
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise as_json or trees.Refused(f"not text: it holds the control character U+{ord(control[0]):04X}", line)
    try:
        return trees.of_yaml(_FILLED_IN_BY_COMMENT.sub(r'\1 "${}"', text) if "#@ " in text else text, budget)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise as_json or trees.Refused(f"not valid YAML: {error.problem}{_hint(text, line)}", line) from error


def _hint(text: str, line: int) -> str:
    """The likely cause, which often lies a little before the line where the parser gives up."""
    nearby = "\n".join(text.split("\n", line)[max(0, line - 3) : line])
    return next((f"; {hint}" for pattern, hint in _HINTS if re.search(pattern, nearby, re.MULTILINE)), "")


def _objects(tree: Tree) -> Iterator[Tree]:
    if isinstance(tree.value, list):
        for item in tree.children.values():
            yield from _objects(item)
    elif isinstance(tree.value, dict):
        is_list = str(tree.value.get("kind")).endswith("List") and isinstance(tree.value.get("items"), list)
        yield from _objects(tree.children["items"]) if is_list else [tree]
