"""The order, the front and the ties: on chosen values, in seeded simulations, and with real processes."""

import random
from itertools import product

import pytest

import mlflow_bench
from mlflow_bench import Metric
from tests.support.bench import TOY
from tests.support.results import judge, render_report, result, variant


def config(name, step_ms, mib, fields=None, **more):
    steady = {"step_ms": step_ms, "peak_memory_mib": mib, **more}
    return variant(name, fields, **{key: [value * f for f in (1, 1.001, 0.999, 1)] for key, value in steady.items()})


def rank(variants, margin, rank_by=None, within=None):
    return judge(result(*variants, margin=margin, settings={"rank_by": rank_by, "within": within}))


def names(rows, mark=None):
    return "".join(row.name for row in rows if mark is None or getattr(row, mark))


def test_the_order_and_the_front_equal_a_search_over_all_pairs():
    chance = random.Random(0)
    for _ in range(100):
        points = dict(zip("abcdefgh", chance.sample(list(product([1, 2, 4, 8], [10, 20, 40])), 8), strict=True))
        limit = chance.choice([15, 25, 45])
        rows = rank([config(n, *p) for n, p in points.items()], 0.02, None, f"peak_memory_mib<={limit}")
        fit = {name: point for name, point in points.items() if point[1] <= limit}
        front = {n for n, p in fit.items() if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in fit.values())}
        assert names(rows.ranking) == "".join(sorted(points, key=lambda name: (name not in fit, points[name][0])))
        assert (set(names(rows.ranking, "fits")), set(names(rows.ranking, "pareto"))) == (fit.keys(), front)


def test_noise_in_memory_puts_no_slower_row_on_the_front():
    assert names(rank([config("a", 1, 100.1), config("b", 2, 100)], 0.02).ranking, "pareto") == "a"


def test_small_steps_in_memory_do_not_add_up_to_push_the_leanest_row_off_the_front():
    assert (
        names(rank([config("a", 1, 103), config("b", 2, 101.5), config("c", 3, 100)], 0.02).ranking, "pareto") == "ac"
    )


def test_tokens_per_second_rank_unless_told_otherwise():
    sides = [
        config("a", 1, 30, tokens_per_s=10),
        config("b", 2, 20, tokens_per_s=40),
        config("c", 3, 10, tokens_per_s=20),
    ]
    assert [names(rank(sides, 0.02, by).ranking) for by in (None, "step_ms", "peak_memory_mib")] == [
        "bca",
        "abc",
        "cba",
    ]


def test_a_tie_for_best_is_broken_by_the_metric_that_is_declared_for_it():
    declared = {"declared": {"latency_ms": Metric(breaks_ties=True)}}
    sides = [
        config("a", 1, 1, declared, goodput_per_s=10.05, latency_ms=28),
        config("b", 1, 1, declared, goodput_per_s=10, latency_ms=10),
        config("c", 1, 1, declared, goodput_per_s=10, latency_ms=10.1),
        config("d", 1, 1, declared, goodput_per_s=5, latency_ms=1),
    ]
    judged = rank(sides, 0.02, "goodput_per_s")
    assert (names(judged.ranking), names(judged.ranking, "tied"), judged.ties_by) == ("bcad", "c", "latency_ms")
    assert "so latency_ms orders them" in render_report(judged)
    clear = rank([sides[3], sides[0]], 0.02, "goodput_per_s")
    assert (names(clear.ranking), clear.ties_by) == ("ad", None)


def test_what_failed_is_not_ranked_and_what_cannot_be_recommended_is_last():
    failed = config("f", 1, 1, {"status": "failed"}, ttft_ms=1)
    sides = [failed, config("n", 2, 1, nan_count=1, ttft_ms=1), config("m", 3, 1), config("a", 4, 1, ttft_ms=1)]
    judged = judge(result(*sides, settings={"within": "ttft_ms<=5"}), {})
    assert [(row.name, row.fits, row.reason) for row in judged.ranking] == [
        ("a", True, None),
        ("n", False, "1 losses were not finite"),
        ("m", False, "ttft_ms was not measured"),
    ]
    assert judged.best.name == "a"
    assert judge(result(*sides[:3], settings={"within": "ttft_ms<=5"}), {}).best is None


def test_memory_from_unlike_sources_makes_no_front():
    sides = [config("a", 1, 30, {"memory_source": "mlx allocator"}), config("b", 2, 20)]
    assert rank(sides, 0.02).pareto_of is None
    assert not any(row.fits for row in rank(sides, 0.02, "peak_memory_mib").ranking)


def test_a_price_gives_the_cost_of_a_million_tokens():
    sides = [config("a", 1, 1, tokens_per_s=1000), config("b", 1, 1, tokens_per_s=500), config("c", 1, 1)]
    judged = judge(result(*sides, settings={"price_per_hour": 3.6, "rank_by": "cost_per_million_tokens"}), {})
    assert [row.value for row in judged.ranking] == pytest.approx([1, 2, None])
    assert "no tokens were logged" in judged.variants[2].warnings[0]


def test_a_toy_of_known_speed_and_memory_is_ranked_exactly(inside):
    known = {"big": (10, 120), "wasteful": (90, 80), "fast": (30, 60), "lean": (270, 0), "over": (1, 200)}
    variants = {name: {"sleep_ms": ms, "hold_mib": mib} for name, (ms, mib) in known.items()}
    suite = inside.write("s.yaml", f"workload: {TOY}\nvariants: {variants | {'huge': {'fault': 'memory'}}}")
    ran = mlflow_bench.run(suite, within="peak_memory_mib<=190", rank_by="step_ms_min", warmup=0, offline=True)
    assert [(row.name, row.fits, row.pareto) for row in ran.ranking] == [
        ("big", True, True),
        ("fast", True, True),
        ("wasteful", True, False),
        ("lean", True, True),
        ("over", False, False),
    ]
    assert [line.split() for line in str(ran).splitlines() if line.startswith("6")] == [
        ["6", "huge", "out", "of", "memory"]
    ]
