"""A rendezvous that is none of the nodes lets a job outlive any of them."""

import secrets
import signal

import pytest

from tests.launcher.launch import OBEY, STAGEWIRE, heard, succeed


@pytest.fixture(params=["service", "etcd"])
def meeting(request, launch, free_port):
    """Kubernetes has the same test, with its manifests."""
    if request.param == "etcd":
        pytest.importorskip("etcd3gw")
        return f"--rdzv-backend etcd --rdzv-endpoint {request.getfixturevalue('etcd').endpoints[0]}"
    port = free_port()
    service = launch(f"rendezvous --host 127.0.0.1 --port {port}", launcher=STAGEWIRE)
    service.await_message("listens")
    return f"--rdzv-endpoint 127.0.0.1:{port}"


def test_the_first_of_three_nodes_is_killed_and_the_others_form_one_new_group(launch, meeting):
    meeting += f" --rdzv-id {secrets.token_hex(4)}"
    conf = "last_call_timeout=1e6,keep_alive_interval=0.5,keep_alive_max_attempt=5"
    nodes = [launch(f"{meeting} --nnodes 2:3 --rdzv-conf {conf}", OBEY) for _ in range(3)]
    by_rank = dict(zip(heard(nodes, "rank", "size"), nodes, strict=True))
    first, *others = (by_rank[rank, 3] for rank in range(3))
    first.send(signal.SIGKILL)
    places = heard(others, "rank", "size", "generation", "restarts")
    assert places == [(0, 2, 1, 0), (1, 2, 1, 0)]

    status = launch(f"status {meeting}", launcher=STAGEWIRE).process
    assert b"generation 1, nodes 2 of 2:3, restarts 0 of 0, resizes 1" in status.stdout.read()
    succeed(others)
