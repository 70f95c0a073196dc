import random
from collections import Counter
from fractions import Fraction

from meganode.cells.deployments.division import Claim, divide, scatter


def one_at_a_time(total, claims):
    shares = {name: claim.low for name, claim in claims.items()}

    def turn(name):
        weight = claims[name].weight
        return weight == 0, Fraction(2 * shares[name] + 1, weight or 1), name

    while sum(shares.values()) < total and (free := [n for n in claims if shares[n] < claims[n].high]):
        shares[min(free, key=turn)] += 1
    return shares


def test_it_is_the_same_as_handing_out_one_at_a_time():
    rng = random.Random(1)
    for _ in range(400):
        claims = {}
        for name in "abcde"[: rng.randint(1, 5)]:
            low = rng.choice([0, 0, rng.randint(0, 8)])
            claims[name] = Claim(rng.choice([0, 1, 1, 2, 3, 7, 1000]), low, low + rng.randint(0, 20))
        total = rng.randint(0, 50)
        assert divide(total, claims) == one_at_a_time(total, claims), (total, claims)


def test_a_larger_total_only_adds():
    # With largest remainders, c would have 2 of 10 and 1 of 11.
    claims = {"a": Claim(6, 0, 99), "b": Claim(6, 0, 99), "c": Claim(2, 0, 99)}
    before = divide(0, claims)
    for total in range(1, 40):
        shares = divide(total, claims)
        assert sorted(shares[name] - before[name] for name in claims) == [0, 0, 1]
        before = shares


def test_the_largest_total_is_divided_exactly():
    total = 2**31 - 1
    shares = divide(total, {f"c{n}": Claim(n, 0, total) for n in range(1, 101)})
    assert sum(shares.values()) == total
    assert all(abs(shares[f"c{n}"] - total * n / 5050) < 1 for n in range(1, 101))


def test_single_replicas_add_up_in_proportion():
    claims = {"a": Claim(6000, 0, 99), "b": Claim(3000, 0, 99), "c": Claim(1000, 0, 99), "d": Claim(0, 0, 99)}
    totals = Counter()
    for index in range(1000):
        totals.update(scatter(1, claims, f"default/app-{index}"))
    assert all(abs(totals[name] - claim.weight / 10) < 50 for name, claim in claims.items()), totals
    assert (totals.total(), totals["d"]) == (1000, 0)


def test_scattering_keeps_the_bounds_and_the_total():
    rng = random.Random(2)
    for seed in range(400):
        claims = {}
        for name in "abcde":
            low = rng.choice([0, 0, 0, 1])
            claims[name] = Claim(rng.choice([0, 1, 3, 1000]), low, low + rng.randint(0, 3))
        total = rng.randint(0, 7)
        shares, divided = scatter(total, claims, str(seed)), divide(total, claims)
        assert sum(shares.values()) == sum(divided.values())
        assert all(claim.low <= shares[name] <= claim.high for name, claim in claims.items())
        assert total < len(claims) or shares == divided
