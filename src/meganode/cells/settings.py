"""What the flags of `meganode cells serve` set."""

from dataclasses import dataclass

from meganode.cells import names
from meganode.kube.controller.election import Election


@dataclass(frozen=True, kw_only=True)
class Settings:
    # What marks the copies of a parent that has no identity yet. By default, the UID of its kube-system.
    identity: str = ""
    election: Election = Election(namespace=names.NAMESPACE, name=names.CONTROLLER)  # noqa: RUF009
    monitor_period_s: float = 2
    probe_timeout_s: float = 5
    # How long a cell may be silent before it is lost, and its share moves.
    grace_period_s: float = 60
    # How long a Deployment's new template must stay healthy in one cell before it goes to the next.
    bake_time_s: float = 30
    allow_kubeconfig_exec: bool = False
    allow_kubeconfig_files: bool = False
    allow_direct_cells: bool = False
