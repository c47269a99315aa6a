import pytest

from stagewire.pipeline import PipelineError
from stagewire.pipeline.schedule import Action, Pass, forwards_first, one_forward_one_backward
from stagewire.pipeline.simulator import simulate


def parse(*programs):
    return tuple(
        tuple(Action(Pass(word[0]), int(word[1:])) for word in program.split())
        for program in programs
    )


def test_1f1b_fills_alternates_and_drains():
    assert one_forward_one_backward(3, 4) == parse(
        "F0 F1 F2 B0 F3 B1 B2 B3", "F0 F1 B0 F2 B1 F3 B2 B3", "F0 B0 F1 B1 F2 B2 F3 B3"
    )


@pytest.mark.parametrize("stages", [1, 2, 3, 8, 64])
@pytest.mark.parametrize("microbatches", [1, 2, 7, 70])
def test_1f1b_has_the_textbook_memory_and_bubble(stages, microbatches):
    result = simulate(one_forward_one_backward(stages, microbatches))
    assert result.peak_microbatches == tuple(min(stages - s, microbatches) for s in range(stages))
    assert result.duration == 3 * (microbatches + stages - 1)
    assert result.bubble == pytest.approx((stages - 1) / (microbatches + stages - 1))


def test_forwards_first_finishes_holding_every_microbatch():
    schedule = tuple(map(forwards_first, one_forward_one_backward(3, 5)))
    assert simulate(schedule).peak_microbatches == (5, 5, 5)


@pytest.mark.parametrize(
    ("programs", "message"),
    [
        (("F0 B0 F1 B1", "F0 F1 B0 B1"), "deadlocks with stage 0 at B0, stage 1 at F1"),
        (("F0 F1 B0 B1", "F1 F0 B0 B1"), r"stage 1 runs forward passes \[1, 0\]"),
        (("F0 F1 B0 B1", "F0 F1 B0"), r"stage 1 runs backward passes \[0\]"),
        (("B0 F0",), "B0 before its forward pass"),
    ],
)
def test_faulty_schedules_are_named(programs, message):
    with pytest.raises(PipelineError, match=message):
        simulate(parse(*programs))
