"""The protocol in simulation: scripted scenes, then seeded chaos."""

import pytest

from stagewire.elastic.rendezvous import Cause, Ended, Formed, Lost, Regroup, Waiting, store
from stagewire.elastic.rendezvous.lease import Lease
from stagewire.elastic.rendezvous.records import BOARD
from tests.elastic.rendezvous.simulation import World


def started(count, least=None, most=None, **settings):
    """A world whose nodes came one by one, and are running."""
    world = World(min_nodes=least or count, max_nodes=most or count, **settings)
    for _ in range(count):
        world.add()
        world.run(0.1)
    world.run(10)
    assert len(world.history) == 1
    return world, world.hosts[:]


def test_nobody_waits_when_everyone_is_present():
    world = World(min_nodes=2, max_nodes=4, max_restarts=1, grace=0)
    hosts = world.add(4)
    world.run(0.1)
    assert all(host.group for host in hosts)
    hosts[2].fail()
    world.run(0.1)
    assert all(host.last(Formed).generation == 1 for host in hosts)


def test_a_group_with_room_restarts_with_no_last_call():
    world, hosts = started(3, 2, 8, max_restarts=1, grace=0)
    hosts[1].fail()
    world.run(0.1)
    assert world.history == [["n0", "n1", "n2"]] * 2


def test_nodes_that_come_close_together_cause_one_regrouping():
    world, (first,) = started(1, 1, 4)
    for _ in range(2):
        world.add()
        world.run(4)
        assert not first.last(Regroup)
    world.run(60)
    assert world.history == [["n0"], ["n0", "n1", "n2"]]
    assert (first.last(Formed).restarts, first.last(Formed).resizes) == (0, 1)


def test_a_spare_waits_for_ever_and_learns_of_the_end():
    world, hosts = started(2, join_timeout=20)
    spare = world.add()
    world.run(100)
    assert "spare" in spare.last(Waiting).reason
    assert not any(host.last(Regroup) for host in hosts)
    for host in hosts:
        host.finish()
    world.run(1)
    assert spare.last(Ended).succeeded
    assert list(world.table.items) == [BOARD]


def test_a_spare_that_replaces_the_only_node_carries_the_counts_on():
    world, (first,) = started(1, max_restarts=1)
    first.fail()
    spare = world.add()
    world.run(1)
    first.kill()
    world.run(30)
    group = spare.last(Formed)
    assert (group.generation, group.restarts, group.resizes) == (2, 1, 1)


def test_survivors_keep_their_order_and_go_before_newcomers():
    world, hosts = started(5, 2, 5)
    hosts[0].kill()
    hosts[3].leave()
    world.add()
    world.run(60)
    assert world.history[1:] == [["n1", "n2", "n4", "n5"]]


def test_failures_on_all_nodes_at_once_count_as_one():
    world, hosts = started(4, max_restarts=1)
    for host in hosts:
        host.fail()
    world.run(1)
    assert {host.last(Formed).restarts for host in hosts} == {1}
    assert len(hosts[0].last(Formed).failures) == 4


def test_a_finished_node_restarts_with_the_rest_but_may_also_go():
    world, (early, late) = started(2, 1, max_restarts=1)
    early.finish()
    world.run(1000)
    late.fail()
    world.run(1)
    assert early.last(Formed).generation == 1
    early.finish()
    world.run(1)
    early.kill()
    world.add()
    world.run(100)
    assert len(world.history) == 2
    late.finish()
    world.run(1)
    assert late.last(Ended).succeeded


def test_a_node_that_is_cut_off_stops_itself_and_comes_back():
    world, (first, second) = started(2, 1, grace=30)
    second.cut(100)
    world.run(13)
    assert second.last(Regroup).within
    assert not second.group
    world.run(200)
    assert world.history == [["n0", "n1"], ["n0"], ["n0", "n1"]]
    assert first.last(Formed).restarts == 0


def test_the_workers_of_a_frozen_agent_die_before_the_others_go_on():
    world, (first, second) = started(2, 1, read_timeout=30)
    second.freeze(100)
    world.run(200)
    assert world.history == [["n0", "n1"], ["n0"], ["n0", "n1"]]
    assert first.last(Formed).restarts == 0


def test_a_node_that_has_given_up_is_still_fenced():
    world, (first, second) = started(2, grace=1e9)
    for host in first, second:
        host.node.receive(store.Closing(), host.clock)
    world.run(20)
    assert second.last(Lost)
    assert second.group  # It may save for as long as the service stays.
    for host in first, second:
        host.cut()
    world.wipe()
    world.run(1)
    assert not world.live


def test_the_node_whose_trouble_came_first_leads_though_it_reports_last():
    world, hosts = started(3, grace=1e-3)
    for host, troubled in (hosts[2], True), (hosts[1], True), (hosts[2], False):
        host.node.suspect(troubled)
        world.run(3)
    assert not hosts[0].last(Regroup)
    world.grace = 1e6
    hosts[0].fail()
    world.run(1)
    for host in hosts[2], hosts[1]:
        host.fail()
        world.run(1)
    assert [failure.host for failure in world.board.reports.values()] == ["n1", "n0", "n2"]


def test_a_node_that_comes_back_after_the_end_does_not_run_the_job_again():
    world, (first, second) = started(2, 1)
    second.cut(100)
    world.run(30)
    first.finish()
    world.run(100)
    assert second.last(Ended).succeeded
    assert len(world.history) == 2


def test_a_closed_connection_is_a_quick_departure_unless_the_node_is_back_at_once():
    world, (first, second) = started(2, 1)
    second.hang_up()
    world.run(30)
    assert not first.last(Regroup)
    second.hang_up()
    second.kill()
    world.run(1.2)
    assert world.history == [["n0", "n1"], ["n0"]]


def test_a_short_outage_disturbs_nobody():
    world, hosts = started(3)
    for host in hosts:
        host.cut(5)
    world.run(100)
    assert not any(host.last(Regroup) for host in hosts)


@pytest.mark.parametrize("deaf", [0, 1], ids=["leader", "follower"])
def test_a_dead_watch_is_noticed(deaf):
    world, hosts = started(3, max_restarts=1)
    hosts[deaf].silence_watch()
    hosts[2].fail()
    world.run(8)
    assert world.history == [["n0", "n1", "n2"]] * 2
    assert hosts[0].last(Formed).cause is Cause.FAILURE


def test_a_store_that_is_gone_for_good_ends_every_node_in_time():
    world, hosts = started(3, read_timeout=30, grace=1)
    for host in hosts:
        host.cut()
    world.run(31)
    assert all("has not answered" in str(host.last(Lost).error) for host in hosts)
    world.run(10)
    assert not any(host.alive for host in hosts)


def test_order_and_counts_survive_a_store_that_forgets_everything():
    world, hosts = started(4, max_restarts=1)
    hosts[0].fail()
    world.run(1)
    world.wipe()
    world.run(10)
    assert world.history[-1] == ["n0", "n1", "n2", "n3"]
    group = hosts[3].last(Formed)
    assert (group.generation, group.restarts, group.resizes) == (2, 1, 1)


def test_a_store_that_forgets_everything_is_named_as_the_reason():
    for seed in range(10):
        world, hosts = started(2, seed=seed)
        world.wipe()
        world.run(10)
        assert all(e.reason for host in hosts for e in host.events if isinstance(e, Regroup))


def test_a_job_that_was_stopped_starts_afresh_and_one_that_was_killed_may_change_terms():
    world, hosts = started(2, max_restarts=1)
    hosts[0].fail()
    world.run(1)
    for host in hosts:
        host.leave()
    world.run(1)
    hosts = world.add(2)
    world.run(1)
    assert (hosts[0].last(Formed).generation, hosts[0].last(Formed).restarts) == (0, 0)
    for host in hosts:
        host.kill()
    hosts = world.add(3, min_nodes=3, max_nodes=3)
    world.run(40)
    assert all(host.last(Formed).generation == 0 for host in hosts)


def test_fixed_ranks_hold_and_pass_to_a_replacement_but_not_to_a_duplicate():
    world = World(min_nodes=3, max_nodes=3)
    hosts = [world.add(node_rank=rank) for rank in (2, 0, 1)]
    world.run(1)
    duplicate = world.add(node_rank=1)
    world.run(5)
    assert "--node-rank 1 is taken, by n2; give each node" in str(duplicate.last(Lost).error)
    hosts[1].kill()
    world.add(node_rank=0)
    world.run(40)
    assert world.history == [["n1", "n2", "n0"], ["n4", "n2", "n0"]]


def test_too_few_nodes_time_out_with_the_count():
    world = World(min_nodes=3, max_nodes=3, join_timeout=20)
    hosts = world.add(2)
    world.run(21)
    errors = [str(host.last(Lost).error) for host in hosts]
    message = "no group after 20 s: 2 of the 3 nodes needed are here; do the others use "
    assert any(error.startswith(message) for error in errors)


def chaos(seed):
    world = World(seed, max_restarts=10**6, join_timeout=1e6, last_call_timeout=1)
    choose = world.random
    least = choose.randint(1, 3)
    most = least + choose.randint(0, 2)
    world.settings |= {"min_nodes": least, "max_nodes": most}
    world.delay, world.grace = choose.choice([0.01, 0.3, 1.4]), choose.choice([0.1, 30])
    world.loss = choose.choice([0, 0.05, 0.3])
    for _ in range(most + 1):
        world.add()
    for _ in range(25):
        world.run(choose.choice([0.01, 1, 15]) * choose.random())
        alive = [host for host in world.hosts if host.alive and not (host.leaving or host.frozen)]
        host = choose.choice(alive or [world.add()])
        match choose.randrange(10):
            case 0:
                host.kill()
            case 1:
                host.leave()
            case 2:
                host.fail()
            case 3:
                host.silence_watch()
            case 4 | 5:
                host.cut(choose.uniform(0, 30))
            case 6:
                host.hang_up()
                host.cut(choose.choice([0, 3]))
            case 7:
                host.freeze(choose.uniform(0, 30))
            case _:
                world.add()

    # Once the faults stop, one group of everyone who fits must form, and be able to finish.
    world.delay, world.grace, world.loss = 0.01, 0.1, 0
    for _ in range(least):
        world.add()
    world.run(100)
    present = [host for host in world.hosts if host.alive]
    assert not any(host.leaving or host.last(Lost) for host in present)
    assert list(world.live.values()) == [min(len(present), most)]
    for host in present:
        host.finish()
    world.run(5)
    assert all(host.last(Ended).succeeded for host in present)
    for (run, generation), group in world.groups.items():
        assert least <= len(group.members) <= most
        assert group.restarts + group.resizes == generation
        if before := world.groups.get((run, generation - 1)):
            stayed = [member for member in before.members if member in group.members]
            assert list(group.members[: len(stayed)]) == stayed


@pytest.mark.parametrize("batch", range(4))
def test_chaos(batch):
    for seed in range(batch * 20, batch * 20 + 20):
        try:
            chaos(seed)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise


def test_chaos_catches_a_lease_that_is_too_long(monkeypatch):
    plain = Lease.__init__
    monkeypatch.setattr(Lease, "__init__", lambda *given: plain(*given[:-1], given[-1] * 2))
    with pytest.raises(AssertionError, match="two live groups"):
        list(map(chaos, range(100)))


def test_a_thousand_nodes_with_deaths_and_a_partition():
    world = World(min_nodes=400, max_nodes=1000, max_restarts=1)
    hosts = world.add(1000)
    world.run(1)
    assert world.messages < 40 * 1000
    assert list(world.live.values()) == [1000]
    hosts[500].fail()
    world.run(1)
    assert world.history[1] == world.history[0]

    world.messages = 0
    world.run(2)
    assert world.messages < 6 * 1000

    leader = world.leader
    lost = [leader, *world.random.sample([host for host in hosts if host is not leader], 300)]
    for host in lost[:100]:
        host.kill()
    for host in lost[100:]:
        host.cut()
    while len(world.groups) < 3 and world.now < 100:
        world.run(1)
    world.run(0.5)
    gone = {host.name for host in lost}
    assert world.history[2:] == [[name for name in world.history[0] if name not in gone]]
    assert list(world.live.values()) == [699]
