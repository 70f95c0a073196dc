"""Runs the operator's command for one cell."""

import asyncio
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from meganode.cells import names
from meganode.cells.connection import check_kubeconfig
from meganode.cells.settings import Settings
from meganode.errors import MeganodeError
from meganode.kube.client.api.kubeconfig import context_in

CELL_VARIABLE = "MEGANODE_CELL"
_GUARD = Path(__file__).with_name("guard.py")
_HEARTBEAT_S = 1


class Command:
    def __init__(self, arguments: Sequence[str], timeout_s: float, settings: Settings) -> None:
        if not shutil.which(arguments[0]):
            raise MeganodeError(
                f"there is no program {arguments[0]!r}. The command is not a shell line: "
                "give each argument by itself after --, or use `-- sh -c '...'`"
            )
        self._arguments, self._timeout_s, self._settings = arguments, timeout_s, settings

    async def __call__(self, cell: str, secret: Mapping[str, bytes]) -> None:
        """Raises MeganodeError unless it succeeds. If this is cancelled, the command is ended first."""
        # A direct cell has none. It gets an empty file, so that kubectl falls back on no other cluster's.
        if kubeconfig := secret.get(names.KUBECONFIG_KEY, b""):
            context = context_in(names.KUBECONFIG_KEY, kubeconfig.decode(errors="replace"))
            check_kubeconfig(context, self._settings)
        guard = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", str(_GUARD), str(len(kubeconfig)), *self._arguments),
            stdin=asyncio.subprocess.PIPE,
            env=os.environ | {CELL_VARIABLE: cell},
            start_new_session=True,
        )
        assert guard.stdin
        try:
            guard.stdin.write(kubeconfig)
            async with asyncio.timeout(self._timeout_s):
                while guard.returncode is None:
                    if not guard.stdin.is_closing():
                        guard.stdin.write(b".")
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_HEARTBEAT_S):
                            await guard.wait()
        except TimeoutError:
            raise MeganodeError(f"the command timed out after {self._timeout_s:g} s, and was ended") from None
        finally:
            guard.stdin.close()
            await guard.wait()
        if guard.returncode:
            raise MeganodeError(f"the command failed with status {guard.returncode}")
