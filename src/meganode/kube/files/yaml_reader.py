"""Turns YAML text into the JSON values that kubectl would make of it.

libyaml parses the text, as its port to Go does for kubectl. PyYAML's own loader is not used, because it gives
scalars, tags, anchors and merge keys other meanings, and puts no bound on what they expand to.
"""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from meganode.kube.files import yaml_scalars

# The aliases of a file may stand for this many bytes, and for some more with each byte of the file.
ALIASED_BYTES_MAX = 64 << 20
_ALIASED_BYTES_PER_BYTE = 16
# What a value counts for beside its text, so that empty ones are bounded too.
_VALUE_BYTES = 16

_MERGE_TAG = yaml_scalars.TAG_PREFIX + "merge"
# Stand in for the key of a mapping: none has been read yet, or it is `<<`.
_NO_KEY, _MERGE = object(), object()
# `cat` leaves each file's byte order mark at the start of its first document.
_INNER_BYTE_ORDER_MARK = re.compile(r"^(---.*\n)\ufeff", re.M)
# Between double quotes go-yaml takes the escape \' and libyaml does not. So the backslash is swapped for the
# escape of a noncharacter, which vanishes between double quotes and is swapped back everywhere else.
_NONCHARACTER, _NONCHARACTER_ESCAPE = "\ufdd0", r"\uFDD0"


class YamlError(ValueError):
    """The message quotes nothing of the text. `line` counts from 1."""

    def __init__(self, problem: str, line: int) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line = line


@dataclass(slots=True)
class _Anchor:
    value: Any
    # Both with aliases expanded. A collection has no size until it ends.
    size_bytes: int | None = None
    depth: int = 0


@dataclass(slots=True)
class _Collection:
    """A mapping or sequence that has begun and not ended."""

    value: Any
    anchor: _Anchor | None = None
    start_bytes: int = 0
    depth: int = 1
    key: Any = _NO_KEY
    written_keys: set[str] | None = None  # which leaves out those that `<<` brought


def load_all(text: str, depth_max: int, *, is_strict: bool = False) -> list[Any]:
    """Each document. An alias is the same object as its anchor, so copy before changing one in place."""
    if "\ufeff" in text:
        text = _INNER_BYTE_ORDER_MARK.sub(r"\1", text)
    builder = _Builder(depth_max, ALIASED_BYTES_MAX + _ALIASED_BYTES_PER_BYTE * len(text), "\\'" in text)
    builder.is_strict = is_strict
    text = text.replace("\\'", _NONCHARACTER_ESCAPE + "'")
    data = text.encode()
    try:
        for event in yaml.parse(data, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            try:
                builder.take(event)
            except ValueError as error:
                raise YamlError(str(error), _line(event.start_mark)) from None
    except yaml.MarkedYAMLError as error:
        raise YamlError(str(error.problem), _line(error.problem_mark)) from None
    except yaml.reader.ReaderError as error:
        raise YamlError(error.reason, data.count(b"\n", 0, error.position) + 1) from None
    return builder.documents


def _line(mark: Any) -> int:
    return int(mark.line) + 1


class _Builder:
    """Builds values from the parser's events, without recursion."""

    def __init__(self, depth_max: int, aliased_bytes_max: int, has_swapped_escapes: bool) -> None:
        self.documents: list[Any] = []
        self.is_strict = False
        self._open = [_Collection(self.documents)]
        self._anchors: dict[str, _Anchor] = {}
        self._bytes = self._aliased_bytes = 0
        self._depth_max = depth_max
        self._aliased_bytes_max = aliased_bytes_max
        self._has_swapped_escapes = has_swapped_escapes

    def take(self, event: Any) -> None:
        kind = type(event)
        if kind is yaml.ScalarEvent:
            self._scalar(event)
        elif kind is yaml.MappingStartEvent:
            self._begin({}, event.anchor)
        elif kind is yaml.SequenceStartEvent:
            self._begin([], event.anchor)
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            self._end()
        elif kind is yaml.AliasEvent:
            self._alias(event.anchor)
        elif kind is yaml.DocumentStartEvent:
            self._anchors.clear()

    def _scalar(self, event: Any) -> None:
        value = text = event.value
        if self._has_swapped_escapes:
            value = text = text.replace(_NONCHARACTER + "'", "'").replace(_NONCHARACTER_ESCAPE, "\\")
        if event.tag is not None:
            value = yaml_scalars.tagged(event.tag, text)
        elif not event.style:
            value = yaml_scalars.plain(text)
        size_bytes = _VALUE_BYTES + len(text if text.isascii() else text.encode())
        self._bytes += size_bytes
        if event.anchor is not None:
            self._anchors[event.anchor] = _Anchor(value, size_bytes)
        parent = self._open[-1]
        is_key = parent.key is _NO_KEY and type(parent.value) is dict
        if is_key and text == "<<" and (event.implicit[0] or event.tag == _MERGE_TAG):
            parent.key = _MERGE
        elif is_key and text == "apiVersion" and len(self._open) == 2 and _is_whole_dump(parent.value):
            raise ValueError("another object begins here, and would replace the one above; put --- before it")
        else:
            self._add(value, 0)

    def _begin(self, value: Any, name: str | None) -> None:
        self._check_depth(1)
        anchor = None
        if name is not None:
            anchor = self._anchors[name] = _Anchor(value)
        self._open.append(_Collection(value, anchor, self._bytes))
        self._bytes += _VALUE_BYTES

    def _end(self) -> None:
        ended = self._open.pop()
        if ended.anchor is not None:
            ended.anchor.size_bytes, ended.anchor.depth = self._bytes - ended.start_bytes, ended.depth
        self._add(ended.value, ended.depth)

    def _alias(self, name: str) -> None:
        if (anchor := self._anchors.get(name)) is None:
            raise ValueError("no anchor of this name comes earlier in the document")
        if anchor.size_bytes is None:
            raise ValueError("its aliases expand without end, because an anchor contains itself")
        self._check_depth(anchor.depth)
        self._bytes += anchor.size_bytes
        self._aliased_bytes += anchor.size_bytes
        if self._aliased_bytes > self._aliased_bytes_max:
            raise ValueError(f"its aliases expand to over {self._aliased_bytes_max >> 20} MiB")
        self._add(anchor.value, anchor.depth)

    def _check_depth(self, depth: int) -> None:
        if len(self._open) - 1 + depth > self._depth_max:
            raise ValueError(f"nested more than {self._depth_max} deep")

    def _add(self, value: Any, depth: int) -> None:
        parent = self._open[-1]
        if depth >= parent.depth:
            parent.depth = depth + 1
        if parent.key is _NO_KEY and type(parent.value) is dict:
            parent.key = value if type(value) is str else yaml_scalars.json_key(value)
            if self.is_strict:
                _note_key(parent)
            return
        if value is None and self.is_strict and parent.key is not _NO_KEY:
            raise ValueError("this key has no value")
        if type(value) is float:
            value = yaml_scalars.json_number(value)
        if parent.key is _NO_KEY:
            parent.value.append(value)
        elif parent.key is _MERGE:
            _merge(parent.value, value)
        else:
            parent.value[parent.key] = value
        parent.key = _NO_KEY


def _note_key(mapping: _Collection) -> None:
    mapping.written_keys = mapping.written_keys or set()
    if mapping.key in mapping.written_keys:
        raise ValueError("this key is given twice")
    mapping.written_keys.add(mapping.key)


def _is_whole_dump(mapping: dict[str, Any]) -> bool:
    """`kubectl get -o yaml >> FILE` writes no separator, and of two equal keys the later would count."""
    match mapping:
        case {"apiVersion": _, "items": list()} | {"apiVersion": _, "metadata": {"uid": _}}:
            return True
    return False


def _merge(mapping: dict[str, Any], value: Any) -> None:
    """The first of several mappings wins. In go-yaml v2 they also replace the keys written above `<<`."""
    for source in reversed(value) if isinstance(value, list) else [value]:
        if not isinstance(source, dict):
            raise ValueError("<< takes a mapping or a list of mappings")
        mapping.update(source)
