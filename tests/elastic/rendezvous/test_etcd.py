"""What only etcd has: several members, TLS, users, and compaction."""

from base64 import b64encode
from contextlib import closing

import pytest

from stagewire.elastic.rendezvous import Failure, Lost, RendezvousError
from stagewire.elastic.rendezvous.etcd import _Etcd
from stagewire.elastic.rendezvous.remote import _messages
from stagewire.errors import SettingError
from tests.elastic.rendezvous.agents import Place, formed, hosts, regroup
from tests.servers import Etcd, hold_port


def test_a_job_survives_losing_the_leader_of_etcd(stack, tmp_path):
    cluster = stack.enter_context(closing(Etcd(tmp_path, 3)))
    leader = cluster.leader()
    endpoints = cluster.endpoints[leader:] + cluster.endpoints[:leader]
    place = Place(stack, "etcd", ",".join([f"127.0.0.1:{hold_port(stack)}", *endpoints]))
    agents = place.agents("ab", (2, 2), max_restarts=1)
    formed(*agents)
    cluster.members[leader].kill()
    agents[1].session.report_failure(Failure(2, "b", "raised"))
    assert regroup(*agents).within is None
    group = formed(*agents)
    assert (hosts(group), group.generation, group.restarts, group.resizes) == (["a", "b"], 1, 1, 0)


def test_tls_and_a_user_with_rights_to_the_prefix_alone(stack, tmp_path):
    cluster = stack.enter_context(closing(Etcd(tmp_path, tls=True)))
    keys = {"key": b64encode(b"/jobs/").decode(), "range_end": b64encode(b"/jobs0").decode()}
    for user in ("root", "trainer"):
        cluster.post("auth/user/add", {"name": user, "password": "open sesame"})
        cluster.post("auth/role/add", {"name": user})
        cluster.post("auth/user/grant", {"user": user, "role": user})
    cluster.post("auth/role/grant", {"name": "trainer", "perm": {"permType": 2, **keys}})
    cluster.post("auth/enable", {})
    (tmp_path / "right").write_bytes(b"open sesame\r\n")
    (tmp_path / "wrong").write_text("barley")

    login = f"user=trainer,password_file={tmp_path}/right,etcd_prefix=/jobs"
    place = Place(stack, "etcd-v2", cluster.urls[0])
    mistakes = {
        login: "TLS with etcd",
        cluster.conf: "refuses",
        f"{cluster.conf},{login},password_file={tmp_path}/wrong": "authentication failed",
        f"{cluster.conf},{login},etcd_prefix=/other": "permission denied",
    }
    for conf, message in mistakes.items():
        error = place.agent("a", (1, 1), conf).expect(Lost).error
        assert isinstance(error, SettingError)
        assert message in str(error)

    agent = place.agent("a", (1, 1), f"{cluster.conf},{login}", max_restarts=1)
    formed(agent)
    cluster.members[0].kill()  # Its tokens die with it.
    cluster.members[0].start()
    agent.session.report_failure(Failure(0, "a", "raised"))
    regroup(agent)
    assert formed(agent).generation == 1


def test_a_watch_from_a_compacted_revision_ends_with_an_error(stack, etcd):
    settings = Place(stack, "etcd", etcd.endpoints[0]).settings()
    keys = stack.enter_context(closing(_Etcd(settings, 10)))
    revisions = [""]
    for _ in range(3):
        revisions.append(keys.put("a", revisions[-1], b"1"))
    etcd.post("kv/compaction", {"revision": revisions[-1]})
    messages = _messages(stack.enter_context(keys.watch("", revisions[1])))
    with pytest.raises(RendezvousError, match="compact"):
        [list(keys.changes(message)) for message in messages]


def test_a_missing_file_is_named_at_once(stack):
    place = Place(stack, "etcd", f"127.0.0.1:{hold_port(stack)}")
    for conf in ("cacert=/missing", "user=u,password_file=/missing"):
        with pytest.raises(SettingError, match="/missing"):
            place.agent("a", (1, 1), conf)
