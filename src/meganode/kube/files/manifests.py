"""Reads the files that users have: JSON or YAML, dumped by kubectl or typed by hand."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meganode.errors import MeganodeError
from meganode.kube.codec.convert import FieldError, M, from_json
from meganode.kube.codec.unknown_fields import UnknownField
from meganode.kube.files import documents

# A file or a directory of them, `-` for standard input, or an object that is already decoded.
Source = str | os.PathLike[str] | Mapping[str, Any]

SUFFIXES = (".json", ".yaml", ".yml")
_LOGS_START = "==== START logs for container "
_LOGS = re.compile(rf"^{_LOGS_START}([^\n]*).*?(?:(==== END logs for container \1)|\Z)", re.M | re.S)


@dataclass(frozen=True, slots=True)
class Manifest:
    """One object, with its `apiVersion` and `kind` known to be strings."""

    origin: str
    body: dict[str, Any]

    @property
    def kind(self) -> str:
        return str(self.body["kind"])

    @property
    def api_version(self) -> str:
        return str(self.body["apiVersion"])

    @property
    def title(self) -> str:
        """Such as `Pod default/web`."""
        metadata = self.body.get("metadata")
        metadata = metadata if isinstance(metadata, dict) else {}
        name = metadata.get("name") or metadata.get("generateName") or "with no name"
        namespace = metadata.get("namespace")
        return f"{self.kind} {namespace}/{name}" if namespace else f"{self.kind} {name}"

    def message(self, message_type: type[M], unknown: list[UnknownField] | None = None) -> M:
        """An unknown field is an error, unless there is a list to add it to."""
        try:
            return from_json(message_type, self.body, unknown)
        except FieldError as error:
            raise self.error(error) from None

    def error(self, problem: object) -> MeganodeError:
        """An error that names the file and the object."""
        return MeganodeError(f"{self.origin}: {self.title}: {problem}")


def read_manifests(
    sources: Iterable[Source],
    on_file: Callable[[str, list[Any]], None] | None = None,
    takes: Callable[[str, Any], bool] = lambda origin, document: False,
) -> Iterator[Manifest]:
    """Every object in the sources, in order, with lists opened. Raises MeganodeError.

    `on_file` is given each file's name and documents, among which are the lists that are empty.
    `takes` is offered each document first, and says whether it was one of another sort.
    """
    for number, source in enumerate(sources, 1):
        if isinstance(source, Mapping):
            if not takes(f"argument {number}", dict(source)):
                yield from _objects(f"argument {number}", "the object", dict(source))
            continue
        if not isinstance(source, str | os.PathLike):
            raise MeganodeError(f"argument {number}: expected a path or a dict, not {type(source).__name__}")
        for origin, text in _contents(os.fspath(source)):
            if not text or text.isspace():
                raise MeganodeError(f"{origin}: empty; did the command that wrote it fail?")
            parsed = documents.parse(origin, _without_logs(text), is_secret=_may_hold_secrets(text))
            if on_file:
                on_file(origin, parsed)
            for position, document in enumerate(parsed, 1):
                if document is not None and not takes(origin, document):
                    yield from _objects(origin, f"document {position}", document)


def _contents(name: str) -> Iterator[tuple[str, str]]:
    try:
        if name == "-":
            yield "standard input", documents.read_stream("standard input", sys.stdin.buffer)
            return
        path = Path(name)
        files = sorted(p for p in path.iterdir() if p.suffix in SUFFIXES) if path.is_dir() else [path]
        if not files:
            raise MeganodeError(f"{name}: the directory holds no .json, .yaml or .yml file")
        for file in files:
            yield str(file), documents.read_text(str(file))
    except OSError as error:
        raise MeganodeError(f"{error.filename or name}: {error.strerror}") from None


def _may_hold_secrets(text: str) -> bool:
    """kubectl writes a Secret's data before its kind, so a dump that was cut short may have only that."""
    return any(sign in text for sign in ("Secret", "stringData", " data:", "\ndata:", "resourceVersion"))


def _without_logs(text: str) -> str:
    """`kubectl cluster-info dump` prints logs between its lists. Empty lines keep the numbering."""
    if _LOGS_START not in text:
        return text
    return _LOGS.sub(lambda logs: "\n" * logs[0].count("\n") if logs[2] else logs[0], text)


def _objects(origin: str, place: str, document: Any, depth: int = 0) -> Iterator[Manifest]:
    implied: dict[str, Any] = {}
    items = document
    if isinstance(document, dict):
        kind = document.get("kind")
        if not (isinstance(kind, str) and kind.endswith("List") and "items" in document):
            yield _manifest(origin, place, document)
            return
        items = document["items"] or []
        if kind != "List":  # The items of a PodList need not say that they are Pods.
            implied = {"apiVersion": document.get("apiVersion"), "kind": kind.removesuffix("List")}
    if not isinstance(items, list) or depth > documents.DEPTH_MAX:
        raise MeganodeError(f"{origin}: {place} is not a Kubernetes object or a list of them")
    for index, item in enumerate(items):
        whole = {**implied, **item} if implied and isinstance(item, dict) else item
        yield from _objects(origin, f"{place}, item {index + 1}", whole, depth + 1)


def _manifest(origin: str, place: str, body: dict[str, Any]) -> Manifest:
    if "items" in body and "kind" not in body:  # kubectl writes a list's kind after its items.
        raise MeganodeError(f"{origin}: {place} has items and no kind; was the file cut short?")
    for field in ("kind", "apiVersion"):
        if not body.get(field) or not isinstance(body[field], str):
            raise MeganodeError(f"{origin}: {place}: {field}: every Kubernetes object needs one")
    return Manifest(origin, body)
