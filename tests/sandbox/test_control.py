import errno
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from meganode.errors import MeganodeError
from meganode.sandbox import control
from tests.support.kube.cluster import eventually


def ask(directory, work):
    control.clear(directory)
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(control.ask, directory, control.REPORT, lambda: None)
        eventually(lambda: control.answer(directory, math.inf, {control.REPORT: work}) or asking.done())
        return asking.result()


@pytest.mark.parametrize("content", [b"", b"-1"])
def test_an_answer_arrives_as_it_was_given(tmp_path, content):
    assert ask(tmp_path, lambda: content) == content


def test_whoever_asked_hears_why_there_is_no_answer(tmp_path):
    def fail():
        raise OSError(errno.EISDIR, "Is a directory", "report.html")

    with pytest.raises(MeganodeError, match=r"could not answer: .*Is a directory: 'report.html'"):
        ask(tmp_path, fail)
