"""The annotations by which a user steers a Deployment."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from meganode.cells import names
from meganode.durations import parse_duration_s
from meganode.errors import MeganodeError
from meganode.kube.types.selector_syntax import SelectorError, parse_labels
from meganode.kube.types.selectors import Selector

ANNOTATIONS = (names.CELL_SELECTOR, names.WEIGHTS, names.MAX_SHARE, names.REBALANCE, names.BAKE_TIME)
_CHARACTERS_MAX = 16_384
_WEIGHT = re.compile(r"\s*([a-z0-9][-a-z0-9.]*)\s*=\s*([0-9]{1,6})\s*")
_MAX_SHARE = re.compile(r"([1-9][0-9]{0,8})|(100|[1-9][0-9]?)%")


class PolicyError(MeganodeError):
    def __init__(self, annotation: str, value: str, problem: str) -> None:
        super().__init__(f"annotation {annotation} is {value[:100]!r}: {problem[:300]}")


@dataclass(frozen=True)
class Policy:
    selector: Selector = ()
    weights: Mapping[str, int] | None = None  # Without them, the cells' offers are the weights.
    max_replicas: int | None = None
    max_percent: int = 100
    bake_s: float | None = None

    def cap(self, replicas: int) -> int:
        """The most that one cell may have. A percentage is rounded up."""
        return self.max_replicas or -(-replicas * self.max_percent // 100)

    def weight(self, cell: str, capacity: int) -> int:
        return capacity if self.weights is None else self.weights.get(cell, 1)


def annotations_of(annotations: Mapping[str, str]) -> dict[str, str]:
    """Those that make the policy."""
    return {name: annotations[name] for name in ANNOTATIONS if name in annotations}


def parse(annotations: Mapping[str, str]) -> Policy:
    for name, value in sorted(annotations.items()):
        if name in ANNOTATIONS and len(value) > _CHARACTERS_MAX:
            raise PolicyError(name, value, f"it may have {_CHARACTERS_MAX:,} characters at most")
        if name.startswith(names.PREFIX) and name not in (*ANNOTATIONS, names.SHARES):
            [nearest] = difflib.get_close_matches(name, ANNOTATIONS, n=1, cutoff=0)
            raise PolicyError(name, value, f"there is no such annotation; the nearest is {nearest}")
    return Policy(
        _selector(annotations.get(names.CELL_SELECTOR, "")),
        _weights(annotations.get(names.WEIGHTS)),
        *_max_share(annotations.get(names.MAX_SHARE, "100%")),
        _bake_s(annotations.get(names.BAKE_TIME)),
    )


def check_cells(annotations: Mapping[str, str], cells: Collection[str]) -> None:
    """Catches a misspelt cell in the weights."""
    for cell in _weights(annotations.get(names.WEIGHTS)) or ():
        if cell not in cells:
            raise PolicyError(names.WEIGHTS, annotations[names.WEIGHTS], f"there is no cell {cell}")


def _selector(text: str) -> Selector:
    try:
        return parse_labels(text)
    except SelectorError as error:
        raise PolicyError(names.CELL_SELECTOR, text, str(error)) from None


def _weights(text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    weights: dict[str, int] = {}
    for term in text.split(","):
        if not (found := _WEIGHT.fullmatch(term)):
            raise PolicyError(names.WEIGHTS, text, f"{term!r} is not CELL=N, with N from 0 to 999999")
        if found[1] in weights:
            raise PolicyError(names.WEIGHTS, text, f"it names {found[1]} twice")
        weights[found[1]] = int(found[2])
    return weights


def _max_share(text: str) -> tuple[int | None, int]:
    if not (found := _MAX_SHARE.fullmatch(text)):
        raise PolicyError(names.MAX_SHARE, text, "it must be a number of replicas from 1, or 1% to 100%")
    return (int(found[1]), 100) if found[1] else (None, int(found[2]))


def _bake_s(text: str | None) -> float | None:
    if text is None:
        return None
    if (seconds := parse_duration_s(text)) is None:
        raise PolicyError(names.BAKE_TIME, text, "it must be a duration, such as 30s or 10m")
    return seconds
