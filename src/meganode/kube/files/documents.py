"""Reads a JSON or YAML file as kubectl does. Every command reads its user's files through this module.

Each function raises MeganodeError with a message that begins with the file's name.
"""

import json
import os
import re
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, TypeVar

import msgspec
from msgspec import inspect

from meganode.errors import MeganodeError
from meganode.kube.files.yaml_scalars import json_number

T = TypeVar("T")

FILE_BYTES_MAX = 2 << 30
SETTINGS_BYTES_MAX = 64 << 20
DEPTH_MAX = 100
_NEITHER_QUOTE_NOR_BRACKET = bytes(set(range(256)) - set(b'"[]{}'))
_ESCAPE = re.compile(rb"\\.")
# YAML reads a bare 1234 as a number, and a bare no or y as a boolean.
_UNQUOTED = re.compile(r"Expected `str( \| null)?`, got `(int|float|bool)`")
_CHUNK_BYTES = 1 << 20
_SPACE = re.compile(r"[\s\ufeff]*")


def read_settings(
    path: str | os.PathLike[str], schema: type[T], *, is_secret: bool = False, is_strict: bool = False
) -> T:
    """A file of one document, as a msgspec Struct. With `is_secret`, no message quotes a line of it.

    With `is_strict`, a key that is repeated or has no value is a mistake. kubectl lets both pass.
    """
    origin = os.fspath(path)
    text = read_text(origin, SETTINGS_BYTES_MAX)
    if is_strict:
        parsed = _yaml_documents(origin, text, is_secret, is_strict=True)
    else:
        parsed = parse(origin, text, is_secret=is_secret)
    documents = [document for document in parsed if document is not None]
    if len(documents) > 1:
        raise MeganodeError(f"{origin}: expected one document, found {len(documents)}")
    return as_settings(origin, documents[0] if documents else {}, schema)


def as_settings(origin: str, document: Any, schema: type[T]) -> T:
    try:
        return convert(document, schema)
    except msgspec.ValidationError as error:
        advice = "; put it in quotes" if _UNQUOTED.match(str(error)) else ""
        raise MeganodeError(f"{origin}: {error}{advice}") from None


def convert(document: Any, schema: type[T]) -> T:
    """As `msgspec.convert`, but null means what it does in Go: a field's default, or an empty string."""
    return msgspec.convert(_without_nulls(document, inspect.type_info(schema)), schema)


def _without_nulls(value: Any, schema: inspect.Type | None) -> Any:
    match value, schema:
        case None, inspect.StrType():
            return ""
        case dict(), inspect.StructType(fields=fields):
            types = {field.encode_name: field.type for field in fields}
            return {
                name: _without_nulls(member, types.get(name))
                for name, member in value.items()
                if member is not None or name not in types
            }
        case dict(), inspect.DictType(value_type=member_type):
            return {name: _without_nulls(member, member_type) for name, member in value.items()}
        case list(), inspect.CollectionType(item_type=item_type):
            return [_without_nulls(item, item_type) for item in value]
        case dict() | list(), inspect.UnionType(types=choices):
            for choice in choices:
                value = _without_nulls(value, choice)
    return value


def read_text(path: str, bytes_max: int = FILE_BYTES_MAX) -> str:
    try:
        with Path(path).open("rb") as stream:
            return read_stream(path, stream, bytes_max)
    except OSError as error:
        raise MeganodeError(f"{path}: {error.strerror}") from None


def read_stream(origin: str, stream: BinaryIO, bytes_max: int = FILE_BYTES_MAX) -> str:
    data = bytearray()
    # In chunks, because `read(n)` reserves n bytes however few there are.
    while chunk := stream.read(_CHUNK_BYTES):
        data += chunk
        if len(data) > bytes_max:
            raise MeganodeError(f"{origin}: larger than the limit of {bytes_max >> 20:,} MiB for one file")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise MeganodeError(f"{origin}: line {line} is not UTF-8 or UTF-16 text") from None


def parse(origin: str, text: str, *, is_secret: bool = False) -> list[Any]:
    """Each document as JSON values. An empty document is None."""
    if not text.startswith(("{", "["), _skip_space(text, 0)):
        return _yaml_documents(origin, text, is_secret)
    try:
        documents = _json_documents(text)
        is_too_deep = _is_too_deep(text)
    except RecursionError:
        is_too_deep = True
    except ValueError as json_error:
        try:  # YAML's flow style starts with a brace too.
            return _yaml_documents(origin, text, is_secret)
        except MeganodeError as yaml_error:
            problem = str(yaml_error).removeprefix(f"{origin}: ")
            raise MeganodeError(f"{origin}: not valid JSON: {json_error}; and {problem}") from None
    if is_too_deep:
        raise MeganodeError(f"{origin}: nested too deeply: the limit is {DEPTH_MAX} levels")
    return documents


def _is_too_deep(valid_json: str) -> bool:
    """Works on the text, at a fraction of the cost of walking the values."""
    unescaped = valid_json.encode()
    if b"\\" in unescaped:
        unescaped = _ESCAPE.sub(b"", unescaped)
    marks = unescaped.translate(bytes.maketrans(b"{}", b"[]"), _NEITHER_QUOTE_NOR_BRACKET).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for _ in range(DEPTH_MAX):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


def _skip_space(text: str, position: int) -> int:
    return space.end() if (space := _SPACE.match(text, position)) else position


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def _json_documents(text: str) -> list[Any]:
    """One value, or several in a row as `jq '.items[]'` prints them."""
    decoder = json.JSONDecoder(
        parse_float=lambda digits: json_number(float(digits)), parse_constant=_refuse_constant
    )
    documents, position = [], 0
    while (position := _skip_space(text, position)) < len(text):
        document, position = decoder.raw_decode(text, position)
        documents.append(document)
    return documents


def _yaml_documents(origin: str, text: str, is_secret: bool, *, is_strict: bool = False) -> list[Any]:
    from meganode.kube.files import yaml_reader  # PyYAML is slow to import, and JSON does not need it.

    try:
        return yaml_reader.load_all(text, DEPTH_MAX, is_strict=is_strict)
    except yaml_reader.YamlError as error:
        # As a literal, the line shows the tab or the odd space that is often the cause.
        line = "".join(text.split("\n", error.line)[error.line - 1 : error.line])
        quote = "" if is_secret else f": {line[:60]!a}"
        raise MeganodeError(f"{origin}: not valid YAML: {error}{quote}") from None
