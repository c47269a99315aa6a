import pytest

from stagewire.pipeline import PipelineError
from stagewire.pipeline.scheduling.schedule import (
    Action,
    Pass,
    forwards_first,
    in_a_v,
    in_rounds,
    named,
    parse_schedule,
)
from stagewire.pipeline.scheduling.simulator import Load, simulate

SIZES = [(1, 1), (1, 3), (2, 1), (2, 4), (3, 2), (3, 7), (8, 3), (8, 20), (64, 5), (64, 131)]


def parse(*programs):
    return tuple(
        tuple(Action(Pass(word[1]), int(word[0]), int(word[2:])) for word in program.split())
        for program in programs
    )


def every_schedule(stages):
    yield from ((name, in_rounds(stages)) for name in ("gpipe", "1f1b", "zb-h1"))
    yield "zb-v", in_a_v(stages)
    yield "interleaved", in_rounds(stages, 2)
    if stages < 10:
        yield "interleaved", in_rounds(stages, 3)


def run(name, placement, microbatches):
    return simulate(named(name, placement, microbatches), placement)


def test_1f1b_fills_alternates_and_drains():
    assert named("1f1b", (0, 1, 2), 4) == parse(
        "0F0 0F1 0F2 0B0 0F3 0B1 0B2 0B3",
        "1F0 1F1 1B0 1F2 1B1 1F3 1B2 1B3",
        "2F0 2B0 2F1 2B1 2F2 2B2 2F3 2B3",
    )


@pytest.mark.parametrize("stages", [1, 2, 3, 4, 5, 7, 16, 33, 64])
def test_every_schedule_finishes_and_does_so_with_forwards_first(stages):
    counts = range(3 * stages + 2) if stages < 8 else (1, stages + 1)
    for name, placement in every_schedule(stages):
        for microbatches in counts:
            schedule = named(name, placement, microbatches)
            simulate(schedule, placement)
            peaks = simulate(tuple(map(forwards_first, schedule)), placement).peaks
            assert peaks == (microbatches * len(placement) // stages,) * stages


@pytest.mark.parametrize(("stages", "microbatches"), SIZES)
def test_gpipe_and_1f1b_have_the_textbook_memory_and_bubble(stages, microbatches):
    gpipe, result = (run(name, in_rounds(stages), microbatches) for name in ("gpipe", "1f1b"))
    assert gpipe.peaks == (microbatches,) * stages
    assert result.peaks == tuple(min(stages - s, microbatches) for s in range(stages))
    assert gpipe.duration == result.duration == 3 * (microbatches + stages - 1)
    assert result.bubble == pytest.approx((stages - 1) / (microbatches + stages - 1))


@pytest.mark.parametrize(("stages", "microbatches"), SIZES)
def test_zb_h1_has_a_third_of_the_bubble_in_the_same_memory(stages, microbatches):
    result = run("zb-h1", in_rounds(stages), microbatches)
    assert max(result.peaks) == min(stages, microbatches)
    if microbatches >= stages:
        assert result.duration == 3 * microbatches + stages - 1


@pytest.mark.parametrize(("stages", "microbatches"), SIZES)
def test_zb_v_waits_only_for_the_first_microbatch(stages, microbatches):
    result = run("zb-v", in_a_v(stages), microbatches)
    assert max(result.peaks) == 2 * min(stages, microbatches)
    if microbatches >= 2 * stages - 1:
        assert result.duration == 6 * microbatches + stages - 1


@pytest.mark.parametrize(("stages", "microbatches"), SIZES)
def test_interleaving_divides_the_bubble_even_with_a_remainder(stages, microbatches):
    result = run("interleaved", in_rounds(stages, 2), microbatches)
    assert max(result.peaks) <= 4 * stages
    if microbatches >= stages:
        assert result.duration == 6 * microbatches + 3 * (stages - 1)


def test_each_cost_counts_where_it_falls():
    loads = [Load(1, 20, held=5, latency=0.5), Load(300, 0, 4000, 10, held=7)]
    result = simulate(parse("0F0 0B0", "1F0 1I0 1W0"), (0, 1), loads)
    assert result.duration == 1 + 0.5 + 300 + 4000 + 0.5 + 20
    assert result.peaks == (5, 7)


@pytest.mark.parametrize(
    ("programs", "message"),
    [
        (("0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1"), "deadlocks with stage 0 at 0B0, stage 1 at 1F1"),
        (("0F0 0F1 0B0 0B1", "1F1 1F0 1B0 1B1"), "stage 1 runs 1F1 out of order"),
        (("0F0 0F1 0B0 0B1", "1F0 1F1 1I0 1B1 1W0"), "stage 1 runs 1B1 out of order"),
        (("0F0 0F1 0B0 0B1", "1F0 1F1 1B0 1I1"), "chunk 1 never finishes micro-batch 1"),
        (("0B0 0F0", ""), "0B0 before its forward pass"),
        (("0F0 0B0", "1F0 1W0 1I0"), "1W0 before its input pass"),
        (("0F0 0I0 0W0", "1F0 1B0"), "no input gradient"),
        (("0F0 1F0 0B0", "1B0"), "stage 0 runs 1F0 but stage 1 has that chunk"),
    ],
)
def test_faulty_schedules_are_named(programs, message):
    with pytest.raises(PipelineError, match=message):
        simulate(parse(*programs), (0, 1))


def test_names_are_read_as_people_type_them():
    assert [parse_schedule(n) for n in ("ZB_H1", "1F1B", "GPipe", "ZBV")] == [
        "zb-h1",
        "1f1b",
        "gpipe",
        "zb-v",
    ]
    with pytest.raises(ValueError, match=r"one of auto, gpipe, .* not 'dualpipe'"):
        parse_schedule("dualpipe")
    with pytest.raises(TypeError, match="not None"):
        parse_schedule(None)
