import pytest
from torch.distributed.elastic.utils import data as reference
from torch.utils.data import DataLoader

from stagewire.elastic.data import CyclingIterator, ElasticDistributedSampler


def shares(kind, size, ranks, start, epoch=0):
    samplers = [kind(range(size), ranks, rank, start) for rank in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    assert all(len(sampler) == len(list(sampler)) for sampler in samplers)
    return [list(sampler) for sampler in samplers]


@pytest.mark.parametrize(("size", "ranks", "start"), [(10, 1, 0), (10, 3, 0), (101, 4, 37)])
@pytest.mark.parametrize("epoch", [0, 3])
def test_the_order_is_pytorchs(size, ranks, start, epoch):
    ours = shares(ElasticDistributedSampler, size, ranks, start, epoch)
    assert ours == shares(reference.ElasticDistributedSampler, size, ranks, start, epoch)
    assert {index for share in ours for index in share} == set(range(start, size))


def test_ranks_may_outnumber_the_remaining_samples():
    ours = shares(ElasticDistributedSampler, 10, 8, 8)
    assert sorted(ours) == [[8]] * 4 + [[9]] * 4


@pytest.mark.parametrize("start", [-1, 10])
def test_a_start_outside_the_data_is_refused(start):
    with pytest.raises(ValueError, match=f"10 samples, not {start}"):
        ElasticDistributedSampler(range(10), 2, 0, start)


def test_epochs_follow_each_other_through_a_loader():
    sampler = ElasticDistributedSampler(range(6), 2, 1)

    def epoch(number):
        sampler.set_epoch(number)
        return iter(DataLoader(range(6), batch_size=3, sampler=sampler))

    batches = [batch.tolist() for batch in CyclingIterator(3, epoch, start_epoch=1)]
    assert batches == [shares(ElasticDistributedSampler, 6, 2, 0, number)[1] for number in (1, 2)]


def test_empty_epochs_are_passed_and_a_finished_run_gives_nothing():
    assert list(CyclingIterator(5000, lambda epoch: [epoch] * (epoch == 4999))) == [4999]
    assert list(CyclingIterator(2, lambda epoch: [epoch], start_epoch=2)) == []


def test_iteration_goes_on_after_a_bad_sample():
    items = CyclingIterator(2, lambda epoch: map(int, ["x", str(epoch)]))
    for epoch in range(2):
        with pytest.raises(ValueError, match="'x'"):
            next(items)
        assert next(items) == epoch
