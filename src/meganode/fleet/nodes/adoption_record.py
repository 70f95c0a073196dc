"""Tells other processes which nodes a fleet adopts by a `--manage-` option, since the nodes bear no mark.

The selection is one entry of the ConfigMap of `pool_sizes.py`.
"""

import msgspec

from meganode.errors import MeganodeError
from meganode.fleet.adoption import NodeSelection
from meganode.fleet.nodes.pool_sizes import Data, PoolSizes
from meganode.fleet.work_queue import RETRY_S, log
from meganode.kube.client.cluster import Cluster, ClusterError, Outcome
from meganode.runtime.clock import REAL_CLOCK, Clock

# No pool's name has an underscore.
_KEY = "adopted_nodes"


async def record_selection(
    cluster: Cluster, fleet_name: str, selection: NodeSelection | None, clock: Clock = REAL_CLOCK
) -> None:
    """Replaces the selection of an earlier run. A fleet that has none creates nothing."""
    stored = PoolSizes(cluster, fleet_name)

    def change(data: Data) -> None:
        if selection:
            data[_KEY] = msgspec.json.encode(selection).decode()
        else:
            data.pop(_KEY, None)

    while True:
        try:
            if selection and not await stored.read():
                await stored.create()
            await stored.edit(change)
            return
        except ClusterError as error:
            if error.outcome is Outcome.REFUSED:
                if selection:
                    log.warning("`fleet fail` and `revive` will not know the adopted nodes: %s", error)
                return
            log.warning("cannot record which nodes are adopted, and will try again: %s", error)
        await clock.sleep(RETRY_S)


async def recorded_selection(cluster: Cluster, fleet_name: str) -> NodeSelection | None:
    stored = PoolSizes(cluster, fleet_name)
    try:
        return msgspec.json.decode((await stored.read()).get(_KEY, "null"), type=NodeSelection | None)
    except msgspec.DecodeError as error:
        raise MeganodeError(f"cannot read {_KEY} in the ConfigMap {stored.key}: {error}") from None
    except ClusterError as error:
        if error.outcome is not Outcome.REFUSED:  # Failing other nodes needs no right to the ConfigMap.
            raise
        return None
