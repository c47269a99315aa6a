"""`auto`: the cuts and placement that it starts with, and the order that it settles on."""

import random
from itertools import combinations, pairwise

import pytest

from stagewire.pipeline.balance import balance
from stagewire.pipeline.costs import Cost, expect, merge
from stagewire.pipeline.ordering import best_order
from stagewire.pipeline.placement import arrange, place
from stagewire.pipeline.planner import Planner
from stagewire.pipeline.schedule import count_splits, forwards_first, in_a_v, in_rounds, named
from stagewire.pipeline.simulator import Load, simulate
from stagewire.pipeline.timeline import latencies
from tests.pipeline.timelines import timelines_of

BLOCK = Cost(790_000)
DISTILGPT2 = [Cost(1536), *[Cost(7_087_872)] * 6, Cost(1536), Cost(38_597_376)]


def train(planner, loads, microbatches, steps, noise=lambda action: 1.0):
    """The schedule of each step, and the steps after which the planner asked for timelines."""
    schedules, observed = [], []
    for step in range(1, steps + 1):
        schedules.append(planner.schedule(microbatches))
        if planner.end_step():
            observed.append(step)
            planner.observe(timelines_of(schedules[-1], loads, noise))
    return schedules, observed


def test_balance_finds_the_best_cuts():
    rng = random.Random(0)

    def score(costs, cuts):
        sums = [sum(costs[a:b]) for a, b in pairwise([0, *cuts, len(costs)])]
        return max(sums), sum(total**2 for total in sums)

    for _ in range(200):
        costs = [rng.choice([0, 1, 2, 5, 30]) for _ in range(rng.randint(1, 8))]
        stages = rng.randint(1, len(costs))
        every = combinations(range(1, len(costs)), stages - 1)
        assert score(costs, balance(costs, stages)) == min(score(costs, cuts) for cuts in every)


@pytest.mark.parametrize("seed", range(60))
def test_orders_for_any_costs_finish_within_their_memory(seed):
    rng = random.Random(seed)
    stages, microbatches = rng.randint(1, 6), rng.randint(0, 13)
    placement = rng.choice([in_rounds(stages), in_a_v(stages), in_rounds(stages, 3)])
    loads = [
        Load(*(rng.choice([0, rng.random()]) for _ in range(4)), rng.randint(1, 9), rng.random())
        for _ in placement
    ]
    limit = rng.uniform(0, 60)
    order = best_order(placement, loads, microbatches, limit, most_effort=6000)
    result = simulate(order.schedule, placement, loads)
    for stage, peak in enumerate(result.peaks):
        one = sum(load.held for load, s in zip(loads, placement, strict=True) if s == stage)
        assert peak <= max(limit, one)
    simulate(tuple(map(forwards_first, order.schedule)), placement)


def test_64_stages_are_planned_within_the_memory_of_1f1b():
    costs = [Cost(10**8)] * 128
    cuts, placement = arrange(costs, 64, "auto", 64, 1.0)
    schedule = Planner("auto", placement, merge(costs, cuts), 1.0).schedule(64)
    result = simulate(schedule, placement)
    assert placement == in_a_v(64)
    assert max(result.peaks) <= 128
    assert result.bubble < 0.25  # 1F1B's is a half.
    simulate(tuple(map(forwards_first, schedule)), placement)


def test_more_memory_buys_a_shorter_step():
    placement, costs = in_rounds(4), [Cost(1, 0.001, 0.002, held=1)] * 4
    loads = expect(costs, placement)
    results = [
        simulate(Planner("auto", placement, costs, memory).schedule(12), placement, loads)
        for memory in (0.01, 0.5, 1, float("inf"))
    ]
    assert [max(result.peaks) for result in results[:3]] == [1, 2, 4]
    assert results[0].duration > results[1].duration > results[2].duration > results[3].duration


@pytest.mark.parametrize(("work", "microbatches"), [(4160, 16), (65_792, 16), (512, 8), (0, 8)])
def test_light_layers_get_one_chunk_a_stage(work, microbatches):
    assert arrange([Cost(work)] * 8, 2, "auto", microbatches, 1.0) == ([4], (0, 1))


def test_heavy_layers_get_a_v_unless_traffic_outweighs_it():
    assert arrange([BLOCK] * 8, 2, "auto", 4, 1.0) == ([2, 4, 6], (0, 1, 1, 0))
    for sent, placement in (2**16, (0, 1, 1, 0)), (2**26, (0, 1)):
        assert arrange([Cost(1, 0.005, 0.01, 100, sent)] * 8, 2, "auto", 4, 1.0)[1] == placement


def test_a_heavy_head_gets_a_stage_to_itself_and_its_tied_embedding():
    assert arrange(DISTILGPT2, 2, "1f1b", 8, 1.0) in (([7], (0, 1)), ([8], (0, 1)))
    cuts, placement = arrange(DISTILGPT2, 2, "auto", 8, 1.0, tied=38_597_376)
    assert placement == (0, 1, 1, 0)
    assert cuts[0] == 1
    assert cuts[2] >= 7


def test_measured_times_outrank_weights():
    costs = [Cost(1, 0.03, 0.06, 1, 1), *[Cost(10**6, 0.01, 0.02, 1, 1)] * 3]
    assert arrange(costs, 2, "1f1b", 8, 1.0) == ([1], (0, 1))


def test_a_users_split_is_placed_or_refused_with_the_remedy():
    assert place("auto", 2, 2) == place("zb-h1", 2, 2) == (0, 1)
    assert place("auto", 2, 4) == place("zb-v", 2, 4) == (0, 1, 1, 0)
    assert place("auto", 2, 6) == place("interleaved", 2, 6) == (0, 1) * 3
    for schedule, chunks, wanted in ("1f1b", 4, 1), ("zb-v", 2, 3), ("interleaved", 2, 3):
        with pytest.raises(ValueError, match=f"after the first, {wanted} "):
            place(schedule, 2, chunks)
    with pytest.raises(ValueError, match="makes 3 chunks"):
        place("auto", 2, 3)
    with pytest.raises(ValueError, match="needs 4 layers"):
        arrange([BLOCK] * 3, 2, "zb-v", 4, 1.0)
    with pytest.raises(ValueError, match="start fewer processes"):
        arrange([BLOCK], 2, "auto", 4, 1.0)


@pytest.mark.parametrize("memory", [0, -1, float("nan"), "2", None, True])
def test_bad_memory_is_refused(memory):
    with pytest.raises((TypeError, ValueError), match="a multiple of what 1F1B holds"):
        Planner("auto", (0, 1), [BLOCK] * 2, memory)


def test_a_named_schedule_never_changes_or_gathers():
    planner = Planner("zb-h1", (0, 1), [BLOCK] * 2, 1.0)
    schedules, observed = train(planner, [Load()] * 2, 4, 70)
    assert set(schedules) == {named("zb-h1", (0, 1), 4)}
    assert (planner.name, observed, planner.schedule(0)) == ("zb-h1", [], ((), ()))


def test_splitting_is_given_up_for_good_where_it_proves_slow():
    planner = Planner("auto", (0, 1), [BLOCK] * 2, 1.0)
    schedules, _ = train(planner, [Load(0.01, 0.02, 0.02, 0.02)] * 2, 4, 300)
    assert count_splits(schedules[0])
    assert set(schedules[3:]) == {named("1f1b", (0, 1), 4)}
    assert planner.name == "auto (1f1b)"


def test_splitting_is_taken_up_where_few_weights_do_much_work():
    planner = Planner("auto", (0, 1), [Cost(100)] * 2, 1.0)
    loads = [Load(0.01, 0.02, 0.011, 0.011)] * 2
    schedules, _ = train(planner, loads, 8, 6)
    assert not count_splits(schedules[0])
    assert 0 < count_splits(schedules[-1]) < 8
    first, last = (simulate(schedules[i], (0, 1), loads).duration for i in (0, -1))
    assert last < 0.97 * first


@pytest.mark.parametrize("seed", range(3))
def test_noise_does_not_unsettle_a_good_order(seed):
    rng = random.Random(seed)
    planner = Planner("auto", in_a_v(2), [Cost(2 * BLOCK.work)] * 4, 1.0)
    loads = [Load(0.009, 0.018, 0.0100, 0.0087, latency=1e-4)] * 4

    def noise(action):
        return rng.uniform(0.95, 1.05) * (3 if rng.random() < 0.02 else 1)

    schedules, observed = train(planner, loads, 4, 1100, noise)
    assert len(set(schedules[5:])) == 1
    assert len(observed) < 15
    assert 8 * 0.027 / simulate(schedules[-1], in_a_v(2), loads).pace > 0.95


def test_a_lasting_change_of_costs_is_followed():
    planner = Planner("auto", (0, 1), [Cost(100)] * 2, 1.0)
    before, _ = train(planner, [Load(1e-4, 1e-4, 2e-4, 2e-4)] * 2, 4, 10)
    after, _ = train(planner, [Load(0.01, 0.02, 0.011, 0.011)] * 2, 4, 60)
    assert not count_splits(before[-1])
    assert count_splits(after[-1])


def test_latency_is_measured_between_clocks_that_disagree():
    loads = [Load(latency=0.25), Load(latency=0.125), Load()]
    timelines = timelines_of(named("1f1b", (0, 1, 2), 6), loads, offsets=[500, -70, 9])
    assert latencies(timelines) == [0.25, 0.125, 0]
