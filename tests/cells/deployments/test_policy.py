import pytest

from meganode.cells import names
from meganode.cells.deployments.policy import PolicyError, check_cells, parse


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (names.CELL_SELECTOR, "region in eu", "found 'eu'"),
        (names.WEIGHTS, "a=1,b", "'b' is not CELL=N"),
        (names.WEIGHTS, "a=-1", "is not CELL=N"),
        (names.WEIGHTS, "a=1,a=2", "names a twice"),
        (names.WEIGHTS, "a=1," * 5000, "16,384 characters"),
        (names.MAX_SHARE, "0", "from 1"),
        (names.MAX_SHARE, "101%", "1% to 100%"),
        (names.BAKE_TIME, "30", "must be a duration"),
        (names.PREFIX + "weight", "a=1", "the nearest is cells.meganode/weights"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_annotation_is_named_with_its_cause(name, value, cause):
    with pytest.raises(PolicyError) as raised:
        parse({name: value})
    assert name in str(raised.value)
    assert cause in str(raised.value)


def test_weights_must_name_cells():
    with pytest.raises(PolicyError, match="there is no cell c"):
        check_cells({names.WEIGHTS: "a=1, c=2"}, ["a", "b"])


def test_a_cap_in_percent_is_rounded_up():
    assert [parse({names.MAX_SHARE: "50%"}).cap(replicas) for replicas in (0, 1, 4, 5)] == [0, 1, 2, 3]
