"""The tenants file: what it may hold, how its mistakes are named, and when it is read again."""

import asyncio

import pytest

from meganode.cli.store import _read_tenants
from meganode.errors import MeganodeError
from meganode.sandbox.pki.certificates import Authority
from meganode.store.server.listening import Listeners
from meganode.store.settings import Settings, Tenancy
from meganode.store.tenants import paths, reloader
from meganode.store.tenants.file import NOBODY, Caller, Identity
from tests.support.cli import refusal
from tests.support.loops import on_asyncio

ONE = "tenants: [{name: a, clients: [x], quota: 1GiB}]"


@pytest.fixture
def read(tmp_path):
    def read(text, adopter="", member_certificate=None):
        (path := tmp_path / "tenants.yaml").write_text(text)
        return _read_tenants(path, Settings(quota_bytes=64 << 30), adopter, member_certificate)

    return read


@pytest.mark.parametrize(
    ("quota", "size"),
    [("1GiB", 1 << 30), ("1Gi", 1 << 30), ("1.5G", 15 * 10**8), ("512 MB", 512 * 10**6), ("2e9", 2 * 10**9)],
)
def test_sizes_are_spelt_as_in_flags_and_in_kubernetes(read, quota, size):
    assert read(ONE.replace("1GiB", quota)).file.tenancy.tenants["a"].quota_bytes == size


def test_a_limit_comes_from_the_tenant_or_else_from_the_defaults(read):
    text = """
        defaults: {quota: 1Mi, history: 2Mi}
        tenants:
        - &a {name: a, clients: [x], quota: 3Mi}
        - {<<: *a, name: b, clients: [], history: 4Mi}
        - {name: c, clients: [z]}
    """
    limits = [
        (each.quota_bytes >> 20, each.history_bytes >> 20)
        for each in read(text).file.tenancy.tenants.values()
    ]
    assert limits == [(3, 2), (3, 4), (1, 2)]


def test_by_default_each_has_etcds_quota_and_a_share_of_the_history(read):
    text = "tenants:\n" + "".join(f"- {{name: t{n}, clients: [t{n}]}}\n" for n in range(1000))
    tenants = read(text).file.tenancy.tenants.values()
    assert {each.quota_bytes for each in tenants} == {2 << 30}
    assert sum(each.history_bytes for each in tenants) <= 2 * Settings.history_bytes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "missing required field `tenants`"),
        ("tenants:\n", "line 1: this key has no value"),
        ("tenants:\n- name: a\n  clients: [x]\n  quota:", "line 4: this key has no value"),
        ("tenants:\n- name: a\n", "missing required field `clients` - at `$.tenants[0]`"),
        (ONE[:-9], "not valid YAML: line 2"),
        (f"{ONE}\n{ONE}", "line 2: this key is given twice"),
        (f"{ONE}\noperator: [y]", "unknown field `operator`"),
        (f"{ONE}\ndefaults: {{name: a}}", "unknown field `name` - at `$.defaults`"),
        (
            ONE.replace("1GiB", "lots"),
            "not a positive size such as 1048576, 512MiB or 8GiB - at `$.tenants[0].quota`",
        ),
        (ONE.replace("1GiB", "512"), "give a unit, as in 512MiB - at `$.tenants[0].quota`"),
        (ONE.replace("name: a", "name: a/b"), "- at `$.tenants[0].name`"),
        (ONE.replace("[x]", "x"), "Expected `array`, got `str` - at `$.tenants[0].clients`"),
        (ONE.replace("name: a", "name: no"), "got `bool` - at `$.tenants[0].name`; put it in quotes"),
        (ONE.replace("[x]", "[1234]"), "got `int` - at `$.tenants[0].clients[0]`; put it in quotes"),
        (ONE.replace("[x]", "[~]"), "- at `$.tenants[0].clients[0]`"),
        (f"{ONE[:-1]}, {{name: a, clients: []}}]", "already that of `$.tenants[0]` - at `$.tenants[1].name`"),
        (
            f"{ONE[:-1]}, {{name: b, clients: [x]}}]",
            "in `$.tenants[0].clients[0]` - at `$.tenants[1].clients[0]`",
        ),
        (f"{ONE}\noperators: [x]", "also in `$.tenants[0].clients[0]` - at `$.operators[0]`"),
    ],
)
def test_a_mistake_is_named_with_its_place(read, text, message):
    with pytest.raises(MeganodeError, match=r"tenants\.yaml: ") as raised:
        read(text)
    assert message in str(raised.value)


def test_a_members_own_name_is_a_members_and_cannot_be_a_tenants(read, tmp_path):
    authority = Authority(tmp_path / "keys")
    file = read(ONE, member_certificate=authority.issue("peer").certificate).file
    assert (file.identify(["peer"]), file.identify(["peer", "x"])) == (Identity(is_member=True), NOBODY)
    with pytest.raises(MeganodeError, match="peer certificate"):
        read(ONE, member_certificate=authority.issue("x").certificate)


def test_flags_that_could_not_hold_are_refused(read, tmp_path):
    with pytest.raises(MeganodeError, match="--adopt-as b names no tenant"):
        read(ONE, adopter="b")
    for url in ("http://127.0.0.1:0", "unix://socket"):
        with pytest.raises(MeganodeError, match="--tenants knows clients by their certificates"):
            Listeners((url,), tenants=read(ONE), allow_plaintext=True)
    flags = "--data-dir", tmp_path / "data", "--tenants", tmp_path / "tenants.yaml"
    assert "--trusted-ca-file" in refusal("store", *flags, timeout=60)


def test_any_common_name_survives_the_path_of_a_forwarded_call():
    caller = Caller("a/tenants/b/é %2F", "c")
    assert paths.caller_of(f"{paths.forwarding_prefix(caller)}/service/Method") == caller


def test_many_new_tenants_come_in_steps_that_never_leave_out_a_known_one():
    tenancy = Tenancy({str(number): Settings() for number in range(100)})
    steps = list(tenancy.in_steps({"99"}))
    assert [len(step.tenants) for step in steps] == [33, 65, 97, 100]
    assert all("99" in step.tenants for step in steps)


@on_asyncio
async def test_a_config_map_is_followed_through_its_link_and_a_mistake_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(reloader, "POLL_S", 0.001)

    def mount(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "file").write_text(text)
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").replace(tmp_path / "..data")

    mount("first", ONE)
    (tmp_path / "file").symlink_to("..data/file")
    following, applied = _read_tenants(tmp_path / "file", Settings(), "", None), asyncio.Queue()
    async with asyncio.timeout(60), following.running(applied.put):
        mount("second", ONE[:20])
        while not following.mistake:
            await asyncio.sleep(0.001)
        assert applied.empty()
        assert list(following.file.tenancy.tenants) == ["a"]
        mount("third", ONE.replace("name: a", "name: b"))
        assert list((await applied.get()).tenancy.tenants) == ["b"]
