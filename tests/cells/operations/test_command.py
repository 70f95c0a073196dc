"""The operator's command, as a real process."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from meganode.cells.operations import guard
from meganode.cells.operations.command import Command
from meganode.cells.settings import Settings
from meganode.errors import MeganodeError
from tests.support.kube.cluster import eventually, is_gone


def kubeconfig(**user):
    config = {
        "current-context": "x",
        "contexts": [{"name": "x", "context": {"cluster": "x", "user": "x"}}],
        "clusters": [{"name": "x", "cluster": {"server": "https://127.0.0.1:1"}}],
        "users": [{"name": "x", "user": user}],
    }
    return {"kubeconfig": json.dumps(config).encode()}


def run(*arguments, secret=None, timeout_s=60):
    asyncio.run(Command(list(map(str, arguments)), timeout_s, Settings())("a.b", secret or {}))


def test_it_gets_its_arguments_as_they_are_and_a_private_kubeconfig_that_is_then_removed(capfd):
    script = 'printf "%s\\n" "$MEGANODE_CELL" "$1" "$KUBECONFIG"; stat -c %a "$KUBECONFIG"; cat "$KUBECONFIG"'
    run("sh", "-c", script, "sh", "$(id); *", secret=(secret := kubeconfig(token="t")))
    cell, argument, path, mode, content = capfd.readouterr().out.splitlines()
    assert (cell, argument, mode, content) == ("a.b", "$(id); *", "600", secret["kubeconfig"].decode())
    assert not Path(path).parent.exists()


def test_each_failure_is_named():
    with pytest.raises(MeganodeError, match="failed with status 3"):
        run("sh", "-c", "exit 3")
    with pytest.raises(MeganodeError, match=r"timed out after 0\.1 s"):
        run("sleep", "600", timeout_s=0.1)
    with pytest.raises(MeganodeError, match="not a shell line"):
        run("echo one; echo two")
    with pytest.raises(MeganodeError, match="--allow-kubeconfig-files"):
        run("true", secret=kubeconfig(tokenFile="token"))


@pytest.mark.parametrize("trap", ["trap 'exit 0' TERM", pytest.param("trap '' TERM", marks=pytest.mark.slow)])
def test_it_ends_with_its_children_when_its_callers_pipe_closes_as_after_a_kill(trap):
    script = f'{trap}; sleep 600 & echo $$ $! "$KUBECONFIG"; wait'
    command = [sys.executable, "-I", guard.__file__, "0", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        shell, sleep, path = process.stdout.readline().split()
        process.stdin.close()
        assert process.wait() == 143
    eventually(lambda: is_gone(int(shell)) and is_gone(int(sleep)))
    assert not Path(path).exists()
