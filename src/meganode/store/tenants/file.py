"""The tenants file, and who a certificate is according to it.

defaults: {quota: 256MiB, history: 16MiB}
operators: [admin]
tenants:
- {name: a, clients: [a-apiserver], quota: 1GiB}
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from meganode.errors import MeganodeError
from meganode.store.settings import Settings, Tenancy

TENANTS_MAX = 10_000
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")

_COMMON_NAME_CHARACTERS_MAX = 256
# A smaller size has lost its unit.
_SIZE_BYTES_MIN = 1024
# As etcd's. It does not follow the number of tenants, or a new one could make the others full.
_DEFAULT_QUOTA_BYTES = 2 << 30
# So that no one tenant can fill a small machine.
_DEFAULT_QUOTA_SHARES = 4
_DEFAULT_HISTORY_BYTES_MIN = 2 << 20

Size = int | str


class Limits(msgspec.Struct, forbid_unknown_fields=True, rename="camel", kw_only=True):
    """What may be set for one tenant, or under `defaults` for all."""

    quota: Size | None = None
    history: Size | None = None
    requests_per_second: int | None = None
    watchers: int | None = None
    queued_bytes: Size | None = None
    connections: int | None = None


# The field of `Settings` that each limit sets.
_SIZES = {"quota": "quota_bytes", "history": "history_bytes", "queued_bytes": "queued_bytes_max"}
_COUNTS = {
    "requests_per_second": "requests_per_s",
    "watchers": "watchers_max",
    "connections": "connections_max",
}
_LIMIT_FIELDS = msgspec.structs.fields(Limits)


class Entry(Limits, kw_only=True):
    name: str
    clients: list[str]


class Document(msgspec.Struct, forbid_unknown_fields=True):
    tenants: list[Entry]
    defaults: Limits = msgspec.field(default_factory=Limits)
    operators: list[str] = []
    members: list[str] = []
    monitors: list[str] = []


class Identity(NamedTuple):
    tenant: str = ""
    is_operator: bool = False
    is_member: bool = False
    is_monitor: bool = False


NOBODY = Identity()


class Caller(NamedTuple):
    """Who makes a call, and in which tenant's keyspace."""

    common_name: str
    tenant: str


@dataclass(frozen=True)
class TenantsFile:
    tenancy: Tenancy
    identities: Mapping[str, Identity]  # by common name

    def identify(self, common_names: Sequence[str]) -> Identity:
        """A certificate whose names disagree is nobody's."""
        found = {self.identities.get(name, NOBODY) for name in common_names}
        return found.pop() if len(found) == 1 else NOBODY

    def allows(self, caller: Caller) -> bool:
        identity = self.identities.get(caller.common_name, NOBODY)
        return identity.is_operator or identity.tenant == caller.tenant


@dataclass(frozen=True)
class Interpreter:
    """Turns the file's document into limits and identities, in the light of the store's flags."""

    origin: str
    settings: Settings
    parse_size: Callable[[str], int]  # raises ValueError
    own_names: tuple[str, ...] = ()  # the common names in this member's peer certificate
    adopter: str = ""

    def interpret(self, document: Document) -> TenantsFile:
        if len(document.tenants) > TENANTS_MAX:
            raise self._mistake(f"a store can have at most {TENANTS_MAX:,} tenants", "tenants")
        defaults = self._with_limits(self._shares(len(document.tenants)), document.defaults, "defaults")
        tenants: dict[str, Settings] = {}
        for index, entry in enumerate(document.tenants):
            place = f"tenants[{index}]"
            if not NAME.fullmatch(entry.name):
                rule = "up to 63 letters, digits, '-', '_' and '.', beginning with a letter or digit"
                raise self._mistake(f"the name {entry.name[:80]!r} must be {rule}", f"{place}.name")
            if entry.name in tenants:
                first = f"`$.tenants[{list(tenants).index(entry.name)}]`"
                raise self._mistake(f"the name {entry.name!r} is already that of {first}", f"{place}.name")
            tenants[entry.name] = self._with_limits(defaults, entry, place)
        return TenantsFile(Tenancy(tenants, self.adopter), self._identities(document))

    def _shares(self, tenants: int) -> Settings:
        store = self.settings
        return replace(
            store,
            quota_bytes=min(store.quota_bytes // _DEFAULT_QUOTA_SHARES, _DEFAULT_QUOTA_BYTES),
            history_bytes=max(store.history_bytes // max(tenants, 1), _DEFAULT_HISTORY_BYTES_MIN),
        )

    def _with_limits(self, settings: Settings, limits: Limits, place: str) -> Settings:
        changes = {}
        for field in _LIMIT_FIELDS:
            if (value := getattr(limits, field.name)) is None:
                continue
            where = f"{place}.{field.encode_name}"
            if field.name in _SIZES:
                changes[_SIZES[field.name]] = self._size(value, where)
            elif value > 0:
                changes[_COUNTS[field.name]] = value
            else:
                raise self._mistake(f"{value} is not a positive number", where)
        return replace(settings, **changes)  # type: ignore[arg-type]

    def _size(self, value: Size, place: str) -> int:
        try:
            size_bytes = self.parse_size(str(value))
        except ValueError as error:
            raise self._mistake(str(error), place) from None
        if size_bytes < _SIZE_BYTES_MIN:
            raise self._mistake(f"{value!r} is less than 1KiB; give a unit, as in 512MiB", place)
        return size_bytes

    def _identities(self, document: Document) -> dict[str, Identity]:
        lists = [
            *(
                (f"tenants[{index}].clients", entry.clients, Identity(entry.name))
                for index, entry in enumerate(document.tenants)
            ),
            ("operators", document.operators, Identity(is_operator=True)),
            ("members", document.members, Identity(is_member=True)),
            ("monitors", document.monitors, Identity(is_monitor=True)),
        ]
        identities: dict[str, Identity] = {}
        places: dict[str, str] = {}
        for field, names, identity in lists:
            for index, name in enumerate(names):
                place = f"{field}[{index}]"
                if not 0 < len(name) <= _COMMON_NAME_CHARACTERS_MAX:
                    rule = f"from 1 to {_COMMON_NAME_CHARACTERS_MAX} characters"
                    raise self._mistake(f"a common name must have {rule}", place)
                if name in places:
                    raise self._mistake(f"the common name {name!r} is also in `$.{places[name]}`", place)
                identities[name], places[name] = identity, place
        for name in self.own_names:
            identity = identities.get(name, NOBODY)
            if identity.tenant:
                raise self._mistake(
                    f"{name!r} is the common name of this member's peer certificate, "
                    "which may act for every tenant, so it cannot be one tenant's client",
                    places[name],
                )
            identities[name] = identity._replace(is_member=True)
        return identities

    def _mistake(self, problem: str, place: str) -> MeganodeError:
        """Names the place as msgspec does."""
        return MeganodeError(f"{self.origin}: {problem} - at `$.{place}`")
