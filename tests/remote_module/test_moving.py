"""The mover, with the meta device in the place of a GPU."""

from collections import defaultdict, namedtuple
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pack_sequence

from stagewire.remote_module.moving import move

CPU, META = torch.device("cpu"), torch.device("meta")


def test_tensors_move_wherever_they_are_and_the_original_stays():
    @dataclass(frozen=True, slots=True)
    class Box:
        content: object

    Pair = namedtuple("Pair", "left right")
    x, function = torch.ones(2), lambda: 1
    value = [Box(Pair(x, "text")), defaultdict(list, key=(x, None)), function]
    value.append(value)
    box, mapping, same_function, itself = moved = move(value, META)
    assert type(box) is Box
    assert type(box.content) is Pair
    assert box.content.left.is_meta
    assert mapping["key"][0] is box.content.left
    assert mapping["other"] == []
    assert same_function is function
    assert itself is moved
    assert value[0].content.left is x


def test_a_value_with_nothing_to_move_is_not_copied():
    value = {"x": [torch.ones(2)], "shape only": torch.ones(2, device=META)}
    assert move(value, CPU) is value


def test_a_moved_tensor_stays_in_the_graph_unless_detached():
    x = torch.ones(2, requires_grad=True)
    assert move({"x": x}, META)["x"].grad_fn.next_functions[0][0].variable is x
    assert not move({"x": x}, CPU, detach=True)["x"].requires_grad


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    (moved,) = move([pack_sequence([torch.ones(2), torch.ones(1)])], META)
    assert moved.data.is_meta
    assert moved.batch_sizes.tolist() == [2, 1]
