"""YAML and JSON as values that know their lines.

PyYAML scans; the values are built here. Its own loaders neither bound nesting and aliases, nor keep lines, nor
read scalars as Kubernetes does, to which a date is a string, `1e3` is a number and `y` is true.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import yaml

MAX_DEPTH = 100
# These two count with aliases expanded.
MAX_VALUES = 250_000
MAX_CHARACTERS = 10_000_000

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_WORDS = {
    spelling: value
    for words, value in (("y yes true on", True), ("n no false off", False), ("null ~", None))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]{1,16}|0[oO][0-7]{1,22}|0[bB][01]{1,64}|0|[1-9][0-9]{0,19})")
_OCTAL = re.compile(r"[-+]?0[0-7]{1,22}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_JSON_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[{}\[\]\n]|[^\s,:{}\[\]"]+')
_JSON_SPACE = re.compile(r"[ \t\n]*")


class Refused(Exception):
    def __init__(self, problem: str, line: int) -> None:
        super().__init__(problem)
        self.line = line


class Tree(NamedTuple):
    value: Any
    line: int
    children: Mapping[str | int, "Tree"] = MappingProxyType({})
    size: int = 1
    """How many keys and values it holds, itself included."""
    characters: int = 0
    """How long its strings are, together."""
    height: int = 0
    """How deep it nests. 0 for a scalar."""


class _Token(NamedTuple):
    kind: Literal["mapping", "sequence", "end", "scalar", "alias"]
    line: int
    value: Any = None
    anchor: str | None = None


def of_yaml(text: str) -> list[Tree]:
    return _Builder(_yaml_tokens(text)).documents()


def of_json(text: str) -> list[Tree]:
    """One value or, as jq prints them, several in a row."""
    decoder, position = json.JSONDecoder(parse_int=float), 0
    with contextlib.suppress(RecursionError):  # The builder refuses that depth, and names the line.
        while (position := _skip_space(text, position)) < len(text):
            position = decoder.raw_decode(text, position)[1]
    return _Builder(_json_tokens(text)).documents()


class _Builder:
    def __init__(self, tokens: Iterator[_Token]) -> None:
        self._tokens = tokens
        self._anchors: dict[str, Tree] = {}
        self._values = 0
        self._characters = 0

    def documents(self) -> list[Tree]:
        return [self._tree(token, 0) for token in self._tokens]

    def _tree(self, token: _Token, depth: int) -> Tree:
        if token.kind == "alias":
            return self._alias(token, depth)
        tree = self._scalar(token, depth) if token.kind == "scalar" else self._collection(token, depth + 1)
        if token.anchor:
            self._anchors[token.anchor] = tree
        return tree

    def _alias(self, token: _Token, depth: int) -> Tree:
        if token.value not in self._anchors:
            raise Refused(f"the alias *{token.value[:64]} has no complete anchor before it", token.line)
        tree = self._anchors[token.value]
        self._count(tree.size, tree.characters, depth + tree.height, token.line)
        return tree

    def _scalar(self, token: _Token, depth: int) -> Tree:
        characters = len(token.value) if isinstance(token.value, str) else 0
        self._count(1, characters, depth, token.line)
        return Tree(token.value, token.line, characters=characters)

    def _collection(self, token: _Token, depth: int) -> Tree:
        values_before, characters_before = self._values, self._characters
        self._count(1, 0, depth, token.line)
        value: Any
        if token.kind == "mapping":
            children = self._mapping(depth)
            value = {key: child.value for key, child in children.items()}
        else:
            children = dict(enumerate(self._members(depth)))
            value = [child.value for child in children.values()]
        height = 1 + max((child.height for child in children.values()), default=0)
        size, characters = self._values - values_before, self._characters - characters_before
        return Tree(value, token.line, children, size, characters, height)

    def _mapping(self, depth: int) -> dict[str | int, Tree]:
        """As for kubectl and Helm, a later key replaces an earlier one, whether or not it came by a merge."""
        children: dict[str | int, Tree] = {}
        members = self._members(depth)
        for key, child in zip(members, members, strict=True):
            if key.height:
                raise Refused("a key must be a string; if this is a Helm template, render it first", key.line)
            if key.value == "<<" and child.height:
                for merged in reversed(list(child.children.values()) if isinstance(child.value, list) else [child]):
                    if not isinstance(merged.value, dict):
                        raise Refused("only objects can be merged with <<", key.line)
                    children |= merged.children
            else:
                name = key.value if isinstance(key.value, str) else json.dumps(key.value)
                children[name] = child._replace(line=key.line) if child.height else child
        return children

    def _members(self, depth: int) -> Iterator[Tree]:
        for token in self._tokens:
            if token.kind == "end":
                return
            yield self._tree(token, depth)

    def _count(self, values: int, characters: int, depth: int, line: int) -> None:
        self._values += values
        self._characters += characters
        if depth > MAX_DEPTH:
            raise Refused(f"nested more than {MAX_DEPTH} levels deep", line)
        if self._values > MAX_VALUES:
            raise Refused(f"more than {MAX_VALUES:,} keys and values, with aliases expanded", line)
        if self._characters > MAX_CHARACTERS:
            raise Refused(f"more than {MAX_CHARACTERS:,} characters, with aliases expanded", line)


def _yaml_tokens(text: str) -> Iterator[_Token]:
    for event in yaml.parse(text, _LOADER):
        line = event.start_mark.line + 1 if event.start_mark else 1
        if isinstance(event, yaml.ScalarEvent):
            yield _Token("scalar", line, _resolved(event.value) if _is_typed(event) else event.value, event.anchor)
        elif isinstance(event, yaml.CollectionStartEvent):
            yield _Token(
                "mapping" if isinstance(event, yaml.MappingStartEvent) else "sequence", line, anchor=event.anchor
            )
        elif isinstance(event, yaml.CollectionEndEvent):
            yield _Token("end", line)
        elif isinstance(event, yaml.AliasEvent):
            yield _Token("alias", line, event.anchor)


def _is_typed(scalar: yaml.ScalarEvent) -> bool:
    """Whether it may be more than a string: it has no quotes, or a standard tag such as `!!int`."""
    if scalar.tag is None:
        return bool(scalar.implicit[0])
    return scalar.tag.startswith(_TAG) and scalar.tag != f"{_TAG}str"


def _json_tokens(text: str) -> Iterator[_Token]:
    """Only for text that is known to be JSON."""
    line = 1
    for match in _JSON_TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token in ("{", "["):
            yield _Token("mapping" if token == "{" else "sequence", line)
        elif token in ("}", "]"):
            yield _Token("end", line)
        else:
            yield _Token("scalar", line, json.loads(token) if token[0] == '"' else _resolved(token))


def _skip_space(text: str, position: int) -> int:
    space = _JSON_SPACE.match(text, position)
    return space.end() if space else position


def _resolved(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    digits = text.replace("_", "") if text[0] != "_" else text
    if _INTEGER.fullmatch(digits):
        return int(digits, 0)
    if _OCTAL.fullmatch(digits):
        return int(digits, 8)
    if _FLOAT.fullmatch(digits) and abs(number := float(digits)) != float("inf"):
        return int(number) if number.is_integer() and abs(number) < 2**63 else number  # JSON prints 1.0 as 1.
    return text
