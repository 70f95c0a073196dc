import pytest

from meganode.errors import MeganodeError
from meganode.kube.pools import read_pools
from meganode.sandbox.supervisor.addresses import reserved_port
from tests.support.cli import refusal


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--nodes", "1", "--pools", "x"], "--nodes or --pools, not both"),
        (["--run-time", "5"], "--run-time: '5' is not a duration"),
        (["--name", "A/b"], "--name: 'A/b' is not a name"),
        (["--stats-fd", "99"], "99 is not open"),
        (["fail", "node-1"], "put the options after `fail`"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause, tmp_path):
    assert cause in refusal("fleet", "--store", f"unix://{tmp_path}/absent", *arguments)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("resources: {example.com/lane: 0.5}", "example.com/lane: 0.5 is not a whole number"),
        ("taints: [{key: a, value: b}, {key: a}]", "2 taints have the key a"),
        ("labels: {-example..com/a: b}", "must begin with a DNS subdomain"),
        (f"annotations: {{a: {'x' * 300_000}}}", "the annotations take more"),
    ],
    ids=["fraction", "taints", "prefix", "annotations"],
)
def test_a_pool_that_the_api_server_would_refuse_is_refused(fields, cause, tmp_path):
    (tmp_path / "pools.yaml").write_text(f"pools: [{{name: odd, count: 1, {fields}}}]")
    with pytest.raises(MeganodeError, match=f"pool odd: .*{cause}"):
        read_pools(tmp_path / "pools.yaml")


@pytest.mark.slow
def test_a_seed_before_the_command_is_not_ignored(tmp_path):
    assert "put the options after" in refusal("fleet", "--seed", "3", "fail", "--count=1", "--dir", tmp_path)


def test_an_unreachable_store_gets_one_line():
    with reserved_port() as port:
        assert "cannot use the store" in refusal("fleet", "--store", f"http://127.0.0.1:{port}")
