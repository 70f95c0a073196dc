"""Reads kubeconfigs, and merges several, as kubectl does.

The official Python client's loader cannot stand in for this. It ignores impersonation, lets the last file of
a list choose the context, and gives YAML another meaning than kubectl's.
"""

import os
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from meganode.errors import MeganodeError
from meganode.kube.files import documents

# Of a token, a key or a bundle of CAs. The bundle of every public CA has a quarter of a MiB.
_FILE_BYTES_MAX = 16 << 20


class Extension(msgspec.Struct):
    name: str = ""
    extension: Any = None


class Server(msgspec.Struct, rename="kebab"):
    """What a kubeconfig calls a cluster."""

    server: str
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[Extension] = []


class Variable(msgspec.Struct):
    name: str
    value: str = ""


class Plugin(msgspec.Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] = []
    env: list[Variable] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always", ""] = ""


class AuthProvider(msgspec.Struct):
    name: str
    config: dict[str, str] = {}


class User(msgspec.Struct, rename="kebab"):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    exec: Plugin | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str] | None] = {}


class Context(msgspec.Struct):
    """The current context. `user` is None if it names one that no file defines."""

    server: Server
    user: User | None
    user_name: str = ""
    user_file: Path = Path()


class _Names(msgspec.Struct):
    cluster: str
    user: str = ""


class _Named(msgspec.Struct):
    name: str = ""
    cluster: dict[str, Any] | None = None
    user: dict[str, Any] | None = None
    context: dict[str, Any] | None = None


class _Kubeconfig(msgspec.Struct, rename="kebab"):
    current_context: str = ""
    clusters: list[_Named] = []
    users: list[_Named] = []
    contexts: list[_Named] = []


_Entry = TypeVar("_Entry")


def current_context(paths: list[Path]) -> Context:
    """The first file to define a thing wins, and its paths are relative to that file."""
    return _current_context({path: _parse(path, read_document(path)) for path in paths})


def context_in(origin: str, text: str) -> Context:
    """Of a kubeconfig that is not in a file. Errors name it as `origin`."""
    return _current_context({Path(origin): _parse(Path(origin), _first_document(origin, text))})


def _current_context(files: dict[Path, _Kubeconfig]) -> Context:
    where = ", ".join(map(str, files))

    def find(section: str, name: str, shape: type[_Entry]) -> tuple[_Entry, Path] | None:
        for path, config in files.items():
            for named in getattr(config, f"{section}s"):
                if named.name == name:
                    try:
                        return documents.convert(getattr(named, section) or {}, shape), path.absolute()
                    except msgspec.ValidationError as error:
                        raise MeganodeError(f"{path}: {section} {name!r}: {error}") from error
        return None

    def require(section: str, name: str, shape: type[_Entry]) -> tuple[_Entry, Path]:
        if found := find(section, name, shape):
            return found
        raise MeganodeError(f"{where}: there is no {section} named {name!r}")

    current = next((config.current_context for config in files.values() if config.current_context), "")
    if not current:
        raise MeganodeError(f"{where}: current-context is not set")
    names, _ = require("context", current, _Names)
    server, file = require("cluster", names.cluster, Server)
    _anchor(server, file, "certificate_authority")
    if not (found := find("user", names.user, User)):
        return Context(server, None if names.user else User(), names.user)
    user, file = found
    _anchor(user, file, "client_certificate", "client_key", "token_file")
    if user.exec and os.sep in user.exec.command:
        _anchor(user.exec, file, "command")
    return Context(server, user, names.user, file)


def read_document(path: Path) -> Any:
    return _first_document(str(path), documents.read_text(str(path), documents.SETTINGS_BYTES_MAX))


def _first_document(origin: str, text: str) -> Any:
    """kubectl reads no other."""
    return next(iter(documents.parse(origin, text, is_secret=True)), None) or {}


def read_file(path: str | Path) -> bytes:
    try:
        with Path(path).open("rb") as file:
            content = file.read(_FILE_BYTES_MAX + 1)
    except (OSError, ValueError) as error:
        raise MeganodeError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if len(content) > _FILE_BYTES_MAX:
        raise MeganodeError(f"cannot read {path}: it is larger than {_FILE_BYTES_MAX >> 20} MiB")
    return content


def _anchor(entry: object, file: Path, *attributes: str) -> None:
    for attribute in attributes:
        if path := getattr(entry, attribute):
            # As in Go, `..` undoes the last name, even if that is a symbolic link's.
            setattr(entry, attribute, os.path.normpath(file.parent / path))


def _parse(path: Path, document: Any) -> _Kubeconfig:
    try:
        return documents.convert(document, _Kubeconfig)
    except msgspec.ValidationError as error:
        raise MeganodeError(f"{path} is not a kubeconfig: {error}") from error
