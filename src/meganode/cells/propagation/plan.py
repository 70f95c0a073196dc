"""Decides what one namespace of one cell should hold, from what is wanted and what is there."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from meganode.cells import names
from meganode.cells.propagation.copies import MESSAGE_TYPES, Copy, source_uid_of
from meganode.cells.propagation.needs import Needs, Reference, needs_of, template_of
from meganode.cells.propagation.sources import Sources
from meganode.kube.types import kinds

_KINDS = {kind.name: kind for kind in MESSAGE_TYPES}


class Want(NamedTuple):
    """A share, ready to be written."""

    copies: tuple[Copy, ...] = ()
    needs: tuple[Needs, ...] = ()
    keep: bool = False
    unsupported: str = ""


NOTHING, AS_IT_IS = Want(), Want(keep=True)


@dataclass
class Plan:
    # To be written, before the workloads.
    dependents: dict[Reference, Copy] = field(default_factory=dict)
    # By the UID of a workload: the dependents that its share needs, and those that its copies there use.
    needed: dict[str, set[Reference]] = field(default_factory=dict)
    in_use: dict[str, set[Reference]] = field(default_factory=dict)
    # To be deleted.
    unwanted: list[Reference] = field(default_factory=list)


def plan(
    namespace: str, wants: Mapping[str, Want], existing: Mapping[Reference, Any], sources: Sources
) -> Plan:
    """`wants` has every live workload of the namespace, by UID. `existing` has only the parent's own copies.

    A dependent stays until the copies that use it have gone, so it takes a second plan to delete it.
    """
    result = Plan()
    owned = {copy.reference for want in wants.values() for copy in want.copies}
    for uid, want in wants.items():
        if want.needs:
            result.needed[uid] = set().union(*(sources.dependents(namespace, needs) for needs in want.needs))

    for reference, found in existing.items():
        if names.WORKLOAD in found.metadata.annotations:
            uid = source_uid_of(found)
            result.in_use.setdefault(uid, set()).update(used_by(reference[0], found, sources))
            want = wants.get(uid, NOTHING)
            if not want.keep and all(copy.reference != reference for copy in want.copies):
                result.unwanted.append(reference)

    for references in (*result.needed.values(), *result.in_use.values()):
        for reference in references - owned:
            if copy := sources.copy_of(namespace, reference):
                result.dependents[reference] = copy

    # A workload whose controller has yet to decide may have pods here, which we do not see.
    undecided = [
        found for found in sources.workloads(namespace) if wants.get(found.metadata.uid, AS_IT_IS).keep
    ]
    for reference in set().union(
        *(sources.dependents(namespace, needs_of(w.spec.template)) for w in undecided)
    ):
        if (
            reference in existing
            and reference not in owned
            and (copy := sources.copy_of(namespace, reference))
        ):
            result.dependents[reference] = copy

    for reference, found in existing.items():
        if names.WORKLOAD in found.metadata.annotations:
            result.dependents.pop(reference, None)
        elif reference not in result.dependents:
            result.unwanted.append(reference)
    return result


def used_by(kind: kinds.Kind, found: Any, sources: Sources) -> set[Reference]:
    """The dependents of a copy's pods, including the pods of earlier templates while a rollout lasts."""
    if (template := template_of(kind, found)) is None:
        return set()
    used = sources.dependents(found.metadata.namespace, needs_of(template))
    if kind is kinds.DEPLOYMENTS and is_rolling(found):
        for each in found.metadata.annotations.get(names.EARLIER_NEEDS, "").split(","):
            kind_name, _, name = each.partition("/")
            if kind_name in _KINDS:
                used.add((_KINDS[kind_name], name))
    return used


def is_rolling(deployment: Any) -> bool:
    status = deployment.status
    return bool(
        status.observedGeneration < deployment.metadata.generation or status.updatedReplicas < status.replicas
    )


def spelled(references: set[Reference]) -> str:
    """As the annotation EARLIER_NEEDS has them."""
    return ",".join(sorted(f"{kind.name}/{name}" for kind, name in references))
