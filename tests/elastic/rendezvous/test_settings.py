"""Flags as users type them, and records as they cross a store."""

import pytest

from stagewire.elastic.rendezvous import Failure, Member, parse_settings
from stagewire.elastic.rendezvous.codec import Codec
from stagewire.elastic.rendezvous.records import Entry, Foreign, Tally, Terms
from stagewire.elastic.rendezvous.settings import parse_endpoint
from stagewire.errors import SettingError

TWO = {"min_nodes": 2, "max_nodes": 2}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("node-1", "node-1:29400"),
        (" node.example:1234\n", "node.example:1234"),
        ("tcp://10.0.0.1:5/", "10.0.0.1:5"),
        ("[::1]:7", "[::1]:7"),
        ("[fe80::1]", "[fe80::1]:29400"),
        ("::1", "[::1]:29400"),
    ],
)
def test_endpoints(text, expected):
    assert str(parse_endpoint(text)) == expected


@pytest.mark.parametrize("text", ["", ":29400", "a:", "a:b", "a:70000", "a b:1", "[a]:1", "a:1:2"])
def test_bad_endpoints(text):
    with pytest.raises(SettingError, match="is no endpoint"):
        parse_endpoint(text)


@pytest.mark.parametrize(
    ("flags", "backend", "rank"),
    [
        ({}, "local", None),
        ({"backend": "c10d", "endpoint": "localhost:0"}, "local", None),
        ({"backend": "static", "endpoint": "a:1"}, "local", 0),
        ({"backend": " C10D ", "endpoint": "a:1", "node_rank": 1, **TWO}, "embedded", None),
        ({"endpoint": "a:1", "node_rank": 1, **TWO}, "embedded", 1),
        ({"backend": "etcd-v2", "endpoint": "a, b"}, "etcd", None),
        ({"backend": "kubernetes", **TWO}, "kubernetes", None),
    ],
)
def test_the_choice_of_back_end_and_rank(flags, backend, rank):
    settings = parse_settings(**flags)
    assert (settings.backend, settings.node_rank) == (backend, rank)


def test_conf_takes_torchruns_spellings():
    settings = parse_settings(
        backend="etcd", endpoint="a", conf=" Timeout = 60;last-call-timeout=1.5,cacert=/A=b,\n"
    )
    assert (settings.join_timeout, settings.last_call_timeout) == (60, 1.5)
    assert (settings.ca_cert, settings.protocol, settings.endpoints[0].port) == (
        "/A=b",
        "https",
        2379,
    )
    assert parse_settings(conf="is_host=No,store_type=tcp").is_host is False


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"backend": "zeus"}, "'zeus' is unknown"),
        (TWO, "a place to meet"),
        ({"endpoint": "a:0", **TWO}, "a place to meet"),
        ({"endpoint": "a,b", **TWO}, "several endpoints"),
        ({"backend": "kubernetes", "endpoint": "a"}, "takes no --rdzv-endpoint"),
        ({"backend": "static", "max_nodes": 2}, "one number"),
        ({"backend": "static", "node_rank": 2, **TWO}, "below --nnodes"),
        ({"min_nodes": 3, "max_nodes": 2}, "MIN <= MAX"),
        ({"conf": "namespace=a"}, "no 'namespace' for the embedded"),
        ({"conf": "join_timeout"}, "KEY=VALUE"),
        ({"conf": "join_timeout=nan"}, "a number"),
        ({"conf": "keep_alive_max_attempt=2.5"}, "a whole number"),
        ({"conf": "is_host=perhaps"}, "true or false"),
        ({"conf": "store_type=file"}, "not supported"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(SettingError, match=message):
        parse_settings(**flags)


def test_a_record_opens_only_with_its_secret_job_and_key():
    member, report = Member("é", 2, 3, extras={"a": "b"}), Failure(1, "h", "raised")
    entry = Entry(member, Terms(1, 2, 3), 14.0, tally=Tally(4, 3, 1), report=report)
    codec = Codec(b"the secret", "job")
    sealed = codec.seal("node", entry)
    assert codec.open("node", sealed) == entry
    assert b"the secret" not in sealed
    assert codec.open("other", sealed) == Foreign()
    assert codec.open("node", sealed[:-1]) == codec.open("node", b"") == Foreign()
    assert Codec(b"another", "job").open("node", sealed) == Foreign()
    assert Codec(b"the secret", "other").open("node", sealed) == Foreign()
