"""The `--leader-elect` flags, which several commands take as kube-controller-manager does."""

from typing import TYPE_CHECKING

from meganode.cli import values
from meganode.errors import MeganodeError

if TYPE_CHECKING:
    from meganode.kube.controller.election import Election


def from_flags(
    enabled: bool, namespace: str, name: str, lease_duration: str, renew_deadline: str, retry_period: str
) -> "Election":
    from meganode.kube.controller.election import Election

    election = Election(
        enabled,
        namespace,
        name,
        values.of("--leader-elect-lease-duration", values.duration_s, lease_duration),
        values.of("--leader-elect-renew-deadline", values.duration_s, renew_deadline),
        values.of("--leader-elect-retry-period", values.duration_s, retry_period),
    )
    if not election.retry_s < election.renew_deadline_s < election.lease_s:
        raise MeganodeError(
            "--leader-elect-retry-period must be less than --leader-elect-renew-deadline, "
            "and that less than --leader-elect-lease-duration"
        )
    return election
