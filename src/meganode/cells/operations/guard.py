"""`python guard.py SIZE COMMAND...` runs an operator's command, and ends it when its caller ends.

It is a process of its own so that it outlives a `kill -9` of the caller. Standard input brings a kubeconfig
of SIZE bytes, and then a byte every second. When those stop, the command and its process group are ended.
The kubeconfig's file is removed in any case. The exit status is the command's, as a shell would give it.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# A caller that is suspended loses its Lease after 15 s, and these two must add up to less.
_SILENCE_MAX_S = 10
_GRACE_S = 3
_POLL_INTERVAL_S = 0.05
_CANNOT_RUN = 127


def _main(size: str, *command: str) -> int:
    signalled: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda caught, _: signalled.append(caught))
    kubeconfig = sys.stdin.buffer.read(int(size))
    if len(kubeconfig) < int(size):
        return _CANNOT_RUN
    with tempfile.TemporaryDirectory(prefix="meganode-cell-") as directory:
        path = Path(directory, "kubeconfig")
        path.touch(0o600)
        path.write_bytes(kubeconfig)
        environment = os.environ | {"KUBECONFIG": str(path)}
        try:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, process_group=0)
        except OSError as error:
            print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            return _CANNOT_RUN
        heard_at = time.monotonic()
        while not signalled and time.monotonic() - heard_at < _SILENCE_MAX_S:
            if (status := child.poll()) is not None:
                return status if status >= 0 else 128 - status
            if select.select([0], [], [], _POLL_INTERVAL_S)[0]:
                if not os.read(0, 4096):
                    break
                heard_at = time.monotonic()
        _end(child)
        return 128 + signal.SIGTERM  # even if it caught the signal, and left with 0


def _end(child: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _GRACE_S
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_S)
            child.poll()
            os.killpg(child.pid, 0)  # Raises once the whole group has gone.
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
