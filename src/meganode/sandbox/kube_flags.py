"""The user's own flags for the Kubernetes programs: checking them, and merging them with ours."""

import math
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from meganode.durations import parse_duration_s
from meganode.errors import MeganodeError
from meganode.fleet.options import Texts, texts

API_SERVER, CONTROLLER_MANAGER = "kube-apiserver", "kube-controller-manager"
KUBELET, KUBE_PROXY = "kubelet", "kube-proxy"
# `meganode controller` and `meganode net controller` do the work of these, here under both of their names.
REPLACED_CONTROLLERS = {
    "node-lifecycle-controller": "nodelifecycle",
    "taint-eviction-controller": "taint-eviction-controller",
    "pod-garbage-collector-controller": "podgc",
    "node-ipam-controller": "nodeipam",
}

_CELLS = "cells"
_FLAG = re.compile(r"(?:--?)?([A-Za-z][-_A-Za-z0-9]*)(=[^\0]*)?")
# With another value, the parts of the cluster could not reach one another.
_RESERVED = {
    API_SERVER: (
        *("--etcd-servers", "--etcd-servers-overrides", "--etcd-prefix", "--secure-port"),
        *("--tls-cert-file", "--tls-private-key-file", "--token-auth-file"),
        *("--requestheader-client-ca-file", "--requestheader-allowed-names"),
        *("--requestheader-username-headers", "--requestheader-group-headers"),
    ),
    CONTROLLER_MANAGER: ("--kubeconfig", "--master"),
    _CELLS: ("--kubeconfig",),
    KUBELET: ("--kubeconfig", "--config", "--hostname-override"),
    KUBE_PROXY: ("--kubeconfig", "--config", "--master"),
}
# Lists in which the user's entry wins over ours of the same name, and our others stay.
_MERGED = ("--feature-gates", "--runtime-config", "--node-labels", "--disable-admission-plugins")
# The flags of kube-controller-manager that `meganode controller` has too.
_PERIODS = ("--node-monitor-period", "--node-monitor-grace-period", "--node-startup-grace-period")
_NUMBERS_MAX = {
    "--node-eviction-rate": math.inf,
    "--secondary-node-eviction-rate": math.inf,
    "--unhealthy-zone-threshold": 1,
}
_COUNTS = ("--large-cluster-size-threshold", "--terminated-pod-gc-threshold")
_CHECK_TIMEOUT_S = 60

_Word = TypeVar("_Word", bound=str | Path)


def normalized(
    api_server: Texts | None,
    controller_manager: Texts | None,
    kubelet: Texts | None,
    kube_proxy: Texts | None,
) -> dict[str, tuple[str, ...]]:
    """For each program that has any, its flags as `--name=value`. The dashes may be left out, as in k3s."""
    given = {
        API_SERVER: api_server,
        CONTROLLER_MANAGER: controller_manager,
        KUBELET: kubelet,
        KUBE_PROXY: kube_proxy,
    }
    flags = {
        program: tuple(_normalized(program, text) for text in texts(given[program])) for program in given
    }
    return {program: each for program, each in flags.items() if each}


def for_cells(given: Texts | None) -> tuple[str, ...]:
    """The flags of `meganode cells serve` are given in the same way."""
    return tuple(_normalized(_CELLS, text) for text in texts(given))


def _normalized(program: str, text: str) -> str:
    if not (match := _FLAG.fullmatch(text)):
        raise MeganodeError(f"--{program}-arg: {text!r} is not one flag of the form --name=value")
    name = "--" + match[1].replace("_", "-")
    if name in (*_RESERVED[program], "--help", "--h", "--version"):
        raise MeganodeError(f"--{program}-arg: the cluster would not start with your own {name}")
    return name + (match[2] or "")


def merged(command: Sequence[_Word], users: Sequence[str]) -> list[_Word | str]:
    """Ours are taken out, and not just overridden, since a repeated list would grow."""
    if not users:
        return list(command)
    ours, names = list(map(str, command)), set(map(_name, users))
    enabled = entries(users, "--enable-admission-plugins")
    if enabled:  # kube-apiserver refuses a plugin that is both enabled and disabled.
        names.add("--disable-admission-plugins")
    result: list[_Word | str] = [word for word in command if _name(str(word)) not in names]
    for name in filter(names.__contains__, _MERGED):
        kept = [entry for entry in entries(ours, name) if entry not in enabled]
        if both := {_name(entry).strip(): entry for entry in (*kept, *entries(users, name))}:
            result.append(f"{name}={','.join(both.values())}")
    return result + [flag for flag in users if _name(flag) not in _MERGED]


def entries(flags: Iterable[str], name: str) -> list[str]:
    """The items of a flag whose value is a list, however often it is given."""
    values = [flag.partition("=")[2] for flag in flags if _name(flag) == name]
    return [entry for value in values for entry in value.split(",") if entry]


def for_our_controller(flags: Sequence[str]) -> list[str]:
    """Those of kube-controller-manager's flags that `meganode controller` takes when it stands in."""
    if asked := {*REPLACED_CONTROLLERS, *REPLACED_CONTROLLERS.values()} & {*entries(flags, "--controllers")}:
        raise MeganodeError(
            f"--controllers: {min(asked)} cannot run behind the gateway, where ours replaces it"
        )
    shared = [flag for flag in flags if _name(flag) in (*_PERIODS, *_NUMBERS_MAX, *_COUNTS)]
    for name, _, value in (flag.partition("=") for flag in shared):
        if name in _PERIODS and not parse_duration_s(value):
            raise MeganodeError(f"{name}: {value!r} is not a positive duration such as 20s")
        if name in _NUMBERS_MAX and not _is_number_up_to(value, _NUMBERS_MAX[name]):
            bound = "from 0 to 1" if _NUMBERS_MAX[name] == 1 else "from 0 up"
            raise MeganodeError(f"{name}: {value!r} is not a number {bound}")
    return shared


def check(program: Path, name: str, flags: Sequence[str]) -> None:
    """Each program parses all of its flags before it prints its version."""
    # A last flag that lacks its value would take `--version` for one, were that to come after it.
    result = subprocess.run(
        [program, "--version", *flags], capture_output=True, text=True, timeout=_CHECK_TIMEOUT_S
    )
    if result.returncode != 0:
        lines = result.stderr.strip().splitlines() or ["it failed"]
        cause = next((line for line in lines if re.match(r"(?i)error:|E\d{4} ", line)), lines[-1])
        cause = re.sub(r'(?i)^error: |^.* err="(.*)"$', lambda match: match[1] or "", cause)
        raise MeganodeError(f"--{name}-arg: {cause}")


def _is_number_up_to(text: str, most: float) -> bool:
    try:
        return math.isfinite(float(text)) and 0 <= float(text) <= most
    except ValueError:
        return False


def _name(flag: str) -> str:
    return flag.partition("=")[0]
