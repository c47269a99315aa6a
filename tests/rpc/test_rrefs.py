"""RRefs: their methods, their travels, and how long their values live."""

import copy
import dataclasses
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stagewire import rpc
from stagewire.errors import CallTimeoutError, PeerDiedError
from tests.rpc.scenes import (
    Tracked,
    Unloadable,
    alive,
    await_all_freed,
    await_arrival,
    echo,
    eventually,
    forget,
    keep,
    kept,
    kill,
    on,
    on_w0,
    open_gate,
    rrefs,
    wait_at_gate,
)


def made_at_gate():
    return Tracked(wait_at_gate(5))


@on_w0()
def test_a_users_methods(channel):
    rref = rpc.remote("w1", wait_at_gate, (torch.ones(2),))
    assert (rref.owner(), rref.owner_name()) == (rpc.get_worker_info("w1"), "w1")
    assert not rref.is_owner()
    assert not rref.confirmed_by_owner()
    on("w1", open_gate)
    eventually(lambda: rref.confirmed_by_owner())
    rref.to_here().zero_()
    assert rref.to_here().tolist() == [1, 1]
    assert on("w1", lambda r: (r.is_owner(), r.local_value().tolist()), rref) == (True, [1, 1])
    assert "'w1'" in repr(rref)
    assert copy.deepcopy([rref])[0] is copy.copy(rref) is rref
    with pytest.raises(RuntimeError, match="only on the owner"):
        rref.local_value()
    with pytest.raises(RuntimeError, match="only as part of an RPC"):
        pickle.dumps(rref)


@on_w0()
def test_an_owners_methods():
    value = Tracked()
    rref = rpc.RRef[Tracked](value)
    assert isinstance(rref, rpc.PyRRef)
    assert (rref.is_owner(), rref.confirmed_by_owner(), rref.owner_name()) == (True, True, "w0")
    assert rref.local_value() is rref.to_here() is value
    assert on("w1", echo, rref).local_value() is value
    assert on("w1", lambda r: r.rpc_sync().add(2), rref) == value.value == 2


MAKERS = {
    "elsewhere": lambda: rpc.remote("w1", Tracked),
    "on itself": lambda: rpc.remote("w0", Tracked),
    "wrapped": lambda: rpc.RRef(Tracked()),
    "returned": lambda: on("w1", lambda: rpc.RRef(Tracked())),
    "came home": lambda: on("w1", rpc.remote, "w0", Tracked),
}


@pytest.mark.parametrize("maker", MAKERS)
@on_w0()
def test_proxies(maker):
    rref = MAKERS[maker]()
    rref.to_here()
    assert rref.rpc_sync().add() == 1
    assert rref.rpc_async().add(amount=2).wait() == 3
    assert rref.remote().add(3).to_here() == 6
    assert rref.remote().add(0).owner() == rref.owner()
    assert "Tracked object" in rref.rpc_sync().__repr__()
    with pytest.raises(AttributeError, match="missing"):
        rref.rpc_sync().missing()
    del rref
    await_all_freed("w0", "w1")


@on_w0()
def test_proxies_and_fetches_have_timeouts_of_their_own():
    for rref in rpc.remote("w1", made_at_gate), rpc.remote("w0", made_at_gate):
        for use in (
            lambda r: r.to_here(0.01),
            lambda r: r.rpc_sync(0.01).add(0),
            lambda r: r.rpc_async(0.01).add(0).wait(),
            lambda r: r.remote(0.01).add(0).to_here(),
        ):
            with pytest.raises(CallTimeoutError, match=r"0\.01 s"):
                use(rref)
        on(rref.owner(), open_gate)
        assert rref.to_here().value == 5


@on_w0()
def test_a_creation_that_times_out_fails_every_later_use_and_is_freed():
    rref = rpc.remote("w1", made_at_gate, timeout=0.01)
    with pytest.raises(CallTimeoutError, match="made_at_gate"):
        rref.to_here()
    on("w1", open_gate)
    eventually(lambda: on("w1", alive) == 1)
    future = rref.rpc_async().add()
    for use in rref.to_here, rref.rpc_sync().add, rref.remote().add, future.wait:
        with pytest.raises(CallTimeoutError):
            use()
    with pytest.raises(CallTimeoutError):
        on("w1", echo, rref)
    assert not rref.confirmed_by_owner()
    del rref
    await_all_freed("w1")


@on_w0()
def test_short_waits_never_spoil_a_creation():
    for i in range(1000):
        rref = rpc.remote("w1", echo, (i,))
        try:
            rref.to_here(1e-6 * (1 + i % 50))
        except CallTimeoutError:
            assert rref.to_here() == i


@on_w0()
def test_threads_share_an_rref_that_is_being_made():
    with ThreadPoolExecutor(4) as pool:
        for i in range(100):
            assert list(pool.map(rpc.RRef.to_here, [rpc.remote("w1", echo, (i,))] * 4)) == [i] * 4


@on_w0()
def test_backward_on_the_owner():
    x = torch.ones(2, requires_grad=True)
    loss = rpc.RRef((x * x).sum())
    loss.backward(retain_graph=True)
    loss.backward()
    assert x.grad.tolist() == [4, 4]
    with pytest.raises(RuntimeError, match="RRef to a tensor"):
        rpc.RRef(1).backward()
    with pytest.raises(RuntimeError, match="needs a context"):
        rpc.remote("w1", torch.ones, (1,)).backward()


@dataclasses.dataclass
class Box:
    inside: object


@on_w0(size=3)
def test_rrefs_nest_in_anything():
    rref = rpc.remote("w1", Tracked, (3,))
    plain, boxed = on("w2", echo, {"a": [(rref, rref)]}), on("w2", echo, value=Box([rref]))
    assert plain["a"][0][0] is plain["a"][0][1]
    assert plain["a"][0][0].to_here().value == boxed.inside[0].to_here().value == 3
    assert on("w2", lambda captured=rref: captured.to_here().value) == 3
    outer = rpc.remote("w2", echo, (rref,))
    del rref, plain, boxed
    assert outer.to_here().rpc_sync().add() == 4
    del outer
    await_all_freed("w0", "w1", "w2")


@on_w0(size=4)
def test_a_value_lives_until_its_last_holder_drops_it(channel):
    on("w2", keep, rpc.remote("w1", made_at_gate))  # passed on before it exists
    on("w2", lambda: on("w3", keep, kept()))
    on("w2", forget)
    on("w1", open_gate)
    assert on("w3", lambda: kept().rpc_sync().add()) == 6
    on("w3", lambda: on("w1", keep, kept()))
    on("w3", forget)
    eventually(lambda: on("w1", rrefs)["owned"] == 0)
    assert on("w1", alive) == 1
    on("w1", forget)
    await_all_freed("w0", "w1", "w2", "w3")


@on_w0()
def test_calls_keep_a_dropped_rref_alive():
    futures = [rpc.remote("w1", Tracked).rpc_async().add() for _ in range(200)]
    results = [rpc.remote("w1", Tracked).remote().add() for _ in range(200)]
    assert torch.futures.wait_all(futures) == [rref.to_here() for rref in results] == [1] * 200
    results.clear()
    await_all_freed("w0", "w1")


def relay(rref, route):
    if not route:
        return rref.rpc_sync().add()
    return rpc.remote(route[0], relay, (rref, route[1:]))


@on_w0(size=4)
def test_rrefs_survive_random_relays():
    def travel(seed):
        route = random.Random(seed).choices(range(4), k=6)
        result = relay(rpc.remote(route[0], Tracked), route[1:])
        while isinstance(result, rpc.RRef):
            result = result.to_here()
        return result

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(travel, range(200))) == [1] * 200
    await_all_freed(0, 1, 2, 3)


def rref_at_gate(owner):
    return wait_at_gate(rpc.remote(owner, Tracked))


@pytest.mark.parametrize("owner", ["w0", "w1", "w2"])
@on_w0(size=3)
def test_rrefs_that_never_reach_user_code_are_given_back(owner):
    with pytest.raises(CallTimeoutError):
        rpc.rpc_sync("w1", rref_at_gate, (owner,), timeout=0.01)
    with pytest.raises(CallTimeoutError):
        rpc.rpc_async("w1", rref_at_gate, (owner,), timeout=0.01).wait()
    on("w1", open_gate)
    rpc.rpc_async("w1", rref_at_gate, (owner,))
    for call in rpc.rpc_sync, rpc.rpc_async, rpc.remote:
        with pytest.raises(TypeError, match="lock"):
            call("w1", echo, ([rpc.remote(owner, Tracked), threading.Lock()],))
    with pytest.raises(ValueError, match="not a number"):
        on("w1", echo, [Unloadable(), rpc.remote(owner, Tracked)])
    with pytest.raises(ValueError, match="not a number"):
        on("w1", lambda: [Unloadable(), rpc.remote(owner, Tracked)])
    with pytest.raises(TypeError, match="lock"):
        on("w1", lambda: [rpc.remote(owner, Tracked), threading.Lock()])
    await_all_freed("w0", "w1", "w2")


@on_w0(size=3)
def test_a_message_that_fails_halfway_gives_back_its_earlier_loans():
    failed = rpc.remote("w1", wait_at_gate, timeout=0.001)
    with pytest.raises(CallTimeoutError):
        failed.to_here()
    with pytest.raises(CallTimeoutError):
        on("w2", echo, [rpc.remote("w1", Tracked), rpc.RRef(Tracked()), failed])
    on("w1", open_gate)
    del failed
    await_all_freed("w0", "w1", "w2")


class CallsWhenFreed:
    def __del__(self):
        on("w0", open_gate)


@on_w0()
def test_a_values_destructor_may_make_calls():
    rpc.remote("w1", CallsWhenFreed)
    wait_at_gate()
    await_all_freed("w1")


@on_w0(size=4, lost=[2])
def test_a_dead_workers_holdings_are_freed_but_not_what_it_passed_on(channel):
    on("w2", lambda: keep([rpc.remote("w1", Tracked, (i,)) for i in range(3)]))
    on("w2", keep, [rpc.remote("w1", Tracked), rpc.RRef(Tracked())], "lent")
    on("w2", lambda: on("w3", keep, kept()[2]))
    eventually(lambda: on("w1", alive) == 4)
    kill("w2")
    eventually(lambda: (alive(), on("w1", alive)) == (0, 1))
    assert on("w3", lambda: kept().rpc_sync().add()) == 3
    on("w3", forget)
    await_all_freed("w0", "w1", "w3")


@on_w0(size=3, lost=[2])
def test_what_is_sent_or_returned_to_the_dead_is_freed():
    on("w2", lambda: keep(rpc.rpc_async("w1", rref_at_gate, ("w0",))))
    on("w1", await_arrival)
    kill("w2")
    eventually(lambda: not on("w1", rpc.stats)["peers"]["w2"]["alive"])
    on("w1", open_gate)
    with pytest.raises(PeerDiedError):
        on("w2", echo, rpc.remote("w1", Tracked))
    with pytest.raises(PeerDiedError):
        rpc.remote("w2", echo, (rpc.remote("w1", Tracked),)).to_here()
    await_all_freed("w0", "w1")
