"""What only Kubernetes has: rights, namespaces, expiring watches, and objects of limited size."""

import subprocess
import sys
from contextlib import closing

import pytest
from kubernetes.config import incluster_config

from stagewire.elastic.rendezvous import Failure, Lost, Member, RendezvousError, kubernetes, remote
from stagewire.elastic.rendezvous.codec import Codec, bounded, check_size
from stagewire.elastic.rendezvous.decision import MOST_REPORTS
from stagewire.elastic.rendezvous.kubernetes import VERBS, _ConfigMaps
from stagewire.elastic.rendezvous.records import BOARD, Board, Fate, Seat, Terms
from stagewire.elastic.rendezvous.settings import MOST_NODES
from stagewire.errors import SettingError
from tests.elastic.rendezvous.agents import PATIENCE, Place, formed, regroup, until


@pytest.fixture
def cluster(request):
    return request.getfixturevalue("kubernetes")


@pytest.fixture
def place(stack, cluster):
    return Place(stack, "kubernetes", conf=f"kubeconfig={cluster.kubeconfig(cluster.namespace())}")


@pytest.mark.parametrize("missing", ["list", "create"])
def test_a_missing_right_is_named(stack, cluster, missing):
    namespace = cluster.namespace()
    account = cluster.account(namespace, [verb for verb in VERBS if verb != missing])
    place = Place(stack, "kubernetes", conf=f"kubeconfig={cluster.kubeconfig(namespace, account)}")
    error = place.agent("a", (1, 1)).expect(Lost).error
    assert isinstance(error, SettingError)
    assert f"cannot {missing} resource" in str(error)


def test_a_missing_namespace_or_kubeconfig_is_named(place, tmp_path):
    error = place.agent("a", (1, 1), "namespace=nowhere").expect(Lost).error
    assert '"nowhere" not found' in str(error)
    with pytest.raises(SettingError, match="name a kubeconfig"):
        place.agent("a", (1, 1), f"kubeconfig={tmp_path}/missing")


def test_a_job_goes_on_when_its_watches_expire(place, monkeypatch):
    monkeypatch.setattr(kubernetes, "WATCH_LIFE", 1)
    watches, plain = [], _ConfigMaps.watch
    monkeypatch.setattr(_ConfigMaps, "watch", lambda *given: watches.append(1) or plain(*given))
    agents = place.agents("ab", (2, 2), max_restarts=1)
    formed(*agents)
    watches.clear()
    until(lambda: len(watches) >= 2)
    agents[1].session.report_failure(Failure(2, "b", "raised"))
    regroup(*agents)
    assert formed(*agents).resizes == 0


def test_a_restart_of_the_api_server_expires_old_revisions_and_disturbs_no_job(
    stack, cluster, place
):
    maps = stack.enter_context(closing(_ConfigMaps(place.settings(), 10)))
    _, old = maps.snapshot("")
    agents = place.agents("ab", (2, 2), "keep_alive_max_attempt=60", max_restarts=1)
    formed(*agents)
    cluster.process.kill()
    cluster.process.start()
    agents[1].session.report_failure(Failure(2, "b", "raised"))
    cluster.await_ready()
    assert regroup(*agents).within is None
    assert formed(*agents).resizes == 0
    messages = remote._messages(stack.enter_context(maps.watch("", old)))
    with pytest.raises(RendezvousError, match="too old"):
        [list(maps.changes(message)) for message in messages]


def test_a_pod_needs_no_settings(stack, cluster, tmp_path, monkeypatch):
    namespace = cluster.namespace()
    (tmp_path / "namespace").write_text(namespace)
    (tmp_path / "token").write_text(cluster.admin_token)
    monkeypatch.setattr(kubernetes, "_POD_NAMESPACE", tmp_path / "namespace")
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", cluster.ca_cert)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", cluster.url.rpartition(":")[2])
    monkeypatch.delenv("KUBECONFIG", raising=False)
    formed(Place(stack, "kubernetes").agent("a", (1, 1)))
    assert len(cluster.call("GET", f"/api/v1/namespaces/{namespace}/configmaps")["items"]) == 2


def test_the_largest_board_fits_in_one_object(stack, place):
    def fits(member):
        try:
            check_size(member)
        except SettingError:
            return False
        return True

    member = next(m for n in range(999, 0, -1) if fits(m := Member("h" * n, 999, 65535)))
    text = "x" * 10**5
    report = bounded(
        Failure(10**6, text, text, text, extras={f"{n}{text}": text for n in range(99)})
    )
    board = Board(
        run="r" * 40,
        terms=Terms(1, MOST_NODES, 0),
        seats=(Seat("n" * 16, 10**6, member, Fate.FINISHED),) * MOST_NODES,
        reports={f"{n:016}": report for n in range(MOST_REPORTS)},
        reason="x" * 2000,
    )
    maps = stack.enter_context(closing(_ConfigMaps(place.settings(), 10)))
    assert maps.put(BOARD, "", Codec(b"secret", "job").seal(BOARD, board))
    with pytest.raises(SettingError, match="1048576"):
        maps.put("larger", "", bytes(1_100_000))


def test_a_job_leaves_only_its_board_and_stays_small(stack, cluster):
    script = """
import select, sys
from stagewire.elastic.rendezvous import *
with Session(parse_settings(backend="kubernetes", conf=sys.argv[1])) as session:
    session.join(Member("a", 1, 1))
    select.select([session], [], [])
    assert isinstance(session.events()[0], Formed)
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""
    namespace = cluster.namespace()
    command = [sys.executable, "-c", script, f"kubeconfig={cluster.kubeconfig(namespace)}"]
    assert int(subprocess.check_output(command, timeout=PATIENCE)) * 1024 < 55e6
    left = cluster.call("GET", f"/api/v1/namespaces/{namespace}/configmaps")["items"]
    assert [item["metadata"]["name"].rpartition("-")[2] for item in left] == [BOARD]
