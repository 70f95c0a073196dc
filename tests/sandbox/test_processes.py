import gc
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from meganode.sandbox.supervisor.component import Component
from meganode.sandbox.supervisor.processes import ChildFailed, Supervisor
from tests.support.kube.cluster import eventually, is_gone


@pytest.fixture
def processes(tmp_path):
    with Supervisor(tmp_path) as supervisor:
        yield supervisor


def _start_script(processes, script, **options):
    """Returns once the script has printed a line."""
    child = processes.start("script", ["sh", "-c", script], **options)
    eventually(child.log_tail, interval_s=0.01)
    return child


def test_all_replicas_but_the_last_may_end(processes):
    names = ["first", "last"]
    first, last = (processes.launch(Component(name, ["sleep", "60"], replicas=names)) for name in names)
    first.stop()
    processes.check()
    last.stop()
    with pytest.raises(ChildFailed):
        processes.check()


def test_a_component_waits_for_its_needs_and_for_nothing_else(processes):
    steps = []

    def component(name, *needs):
        def is_ready():
            steps.append(f"{name} ready")
            return True

        return Component(
            name,
            ["sleep", "60"],
            needs=needs,
            is_ready=is_ready,
            prepare=lambda: steps.append(f"start {name}"),
        )

    processes.run(component("a"), component("b"), component("c", "a", "not run"))
    assert steps == ["start a", "start b", "a ready", "start c", "b ready", "c ready"]


def test_nothing_starts_if_a_component_is_listed_before_its_need(processes):
    with pytest.raises(ValueError, match="a is listed before b"):
        processes.run(Component("a", ["true"], needs=["b"]), Component("b", ["true"]))
    assert not processes.children


def test_an_optional_component_must_still_become_ready(processes):
    processes.launch(Component("early", ["true"], is_optional=True)).stop()
    processes.check()
    with pytest.raises(ChildFailed, match="late exited with status 1"):
        processes.run(Component("late", ["false"], is_optional=True, is_ready=lambda: False))


def test_a_failure_shows_the_last_log_lines(processes):
    processes.start("counter", ["sh", "-c", "seq 100; exit 3"])
    with pytest.raises(ChildFailed, match=r"(?s)counter exited with status 3.*\n  99\n  100$") as failure:
        processes.sleep(60)
    assert "\n  50\n" not in str(failure.value)


def test_a_program_that_cannot_run_says_why(processes, tmp_path):
    processes.start("absent", [tmp_path / "absent"])
    with pytest.raises(ChildFailed, match="No such file"):
        processes.sleep(60)


def test_a_child_that_never_gets_ready_is_named(processes):
    processes.start("sleeper", ["sleep", "60"])
    with pytest.raises(ChildFailed, match=r"sleeper was not ready after 0\.1 s"):
        processes.wait_until_ready("sleeper", lambda: False, 0.1)


def test_a_child_that_ignores_sigterm_is_killed(processes):
    child = _start_script(processes, "trap '' TERM; echo ready; sleep 60", grace_s=0.1)
    processes.stop("script")
    assert child.exit_status == -9
    processes.check()


def test_a_child_takes_its_own_children_with_it(processes):
    grandchild = int(_start_script(processes, "sleep 60 & echo $!; wait").log_tail()[0])
    processes.stop("script")
    eventually(lambda: is_gone(grandchild))


def test_a_child_outlives_the_thread_that_asked_for_it(processes):
    script = "trap 'echo alive' USR1; echo ready; while :; do sleep 60 & wait; done"
    thread = threading.Thread(target=_start_script, args=(processes, script))
    thread.start()
    thread.join()
    gc.collect()
    # By the time a thread has left the list, the kernel has sent its children their parent-death signal.
    eventually(
        lambda: thread.native_id not in [each.id for each in psutil.Process().threads()], interval_s=0.01
    )
    child = processes.children["script"]
    os.kill(child.pid, signal.SIGUSR1)
    eventually(lambda: "alive" in child.log_tail(), interval_s=0.01)
    assert child.running


def test_children_die_with_a_killed_parent(tmp_path):
    script = """if True:
        import pathlib, sys, time
        from meganode.sandbox.supervisor.processes import Supervisor
        print(Supervisor(pathlib.Path(sys.argv[1])).start("sleeper", ["sleep", "600"]).pid, flush=True)
        time.sleep(600)
    """
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        eventually(lambda: psutil.Process(pid).name() == "sleep", interval_s=0.01)
        parent.kill()
    eventually(lambda: is_gone(pid))


def test_a_signal_that_another_thread_receives_ends_a_long_sleep():
    """The kernel may choose any thread, as when a suspended job is killed."""
    script = """if True:
        import pathlib, signal, tempfile, threading
        from meganode.sandbox.supervisor.processes import Supervisor

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with tempfile.TemporaryDirectory() as logs:
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            Supervisor(pathlib.Path(logs)).sleep(3600)
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=30)
    assert "KeyboardInterrupt" in ended.stderr
