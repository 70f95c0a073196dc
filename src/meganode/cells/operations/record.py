"""How far an upgrade has come. It is JSON in a ConfigMap of the parent, so no field's name may change.

A cell takes these steps, and each is written before it begins:

    DRAINING --> UPGRADING --> VERIFYING --> BAKING --> done

After an interruption the same step begins again, and a bake is preceded by verifying. After a halt the cell
starts from the beginning, since the operator may have put the old version back.
"""

import hashlib
from collections.abc import Sequence
from enum import StrEnum
from pathlib import PurePath

import msgspec

from meganode.cells import names
from meganode.cells.operations.health import Baseline
from meganode.cells.operations.session import Session
from meganode.errors import MeganodeError
from meganode.kube.client.cluster import ClusterError, Outcome
from meganode.kube.types import kinds
from meganode.kube.types import objects_pb2 as pb

# Of the ConfigMap, and of the Lease that lets one upgrade run at a time.
KEY = f"{names.NAMESPACE}/upgrade"
_DATA_KEY = "upgrade.json"


class Step(StrEnum):
    DRAINING = "Draining"
    UPGRADING = "Upgrading"
    VERIFYING = "Verifying"
    BAKING = "Baking"


class Current(msgspec.Struct):
    """The cell that has been begun."""

    cell: str
    step: Step
    before: Baseline
    # The operator's own marks, which are put back at the end.
    was_cordoned: bool = False
    was_draining: bool = False
    # Whether a command has ever been started for it.
    is_touched: bool = False
    # The attempts that ran in it when the command began, by their Jobs' keys.
    jobs: dict[str, str] = {}


class Record(msgspec.Struct):
    id: str
    name: str
    cells: list[str] = []
    # The UID of each finished cell's profile, so that a new cell with an old name is not skipped.
    done: dict[str, str] = {}
    current: Current | None = None
    halted: str = ""

    @classmethod
    def new(cls, command: Sequence[str], name: str) -> "Record":
        """Arguments may be secret, so only their hash is kept."""
        digest = hashlib.sha256(ascii([name, *command]).encode()).hexdigest()[:12]
        return cls(digest, name or ascii(PurePath(command[0]).name)[1:-1])

    @property
    def is_complete(self) -> bool:
        return self.current is None and all(cell in self.done for cell in self.cells)


class Store:
    """Each write names the version before it, so one from an upgrade that has lost its Lease fails."""

    def __init__(self, session: Session) -> None:
        self._session, self._version = session, 0

    async def read(self) -> Record | None:
        stored = await self._session.ask(self._session.parent.get(kinds.CONFIG_MAPS, KEY))
        if stored is None:
            return None
        self._version = stored.version
        try:
            return msgspec.json.decode(pb.ConfigMap.FromString(stored.value).data[_DATA_KEY], type=Record)
        except msgspec.DecodeError as error:
            raise MeganodeError(
                f"the ConfigMap {KEY} is not an upgrade's record ({error}); delete it"
            ) from None

    async def write(self, record: Record) -> None:
        namespace, name = kinds.split_key(KEY)
        parent, data = self._session.parent, {_DATA_KEY: msgspec.json.encode(record).decode()}
        metadata = pb.ObjectMeta(namespace=namespace, name=name)
        value = pb.ConfigMap(metadata=metadata, data=data).SerializeToString()
        try:
            self._version = await self._session.ask(
                parent.update(kinds.CONFIG_MAPS, KEY, self._version, value)
                if self._version
                else parent.create(kinds.CONFIG_MAPS, KEY, value)
            )
        except ClusterError as error:
            cause = "someone else has changed it" if error.outcome is Outcome.CONFLICT else error
            raise MeganodeError(f"cannot write the upgrade's record, the ConfigMap {KEY}: {cause}") from None
