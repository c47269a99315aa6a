import socket

import pytest

from stagewire.elastic.agent.ports import reserve_port
from stagewire.elastic.job import LaunchError


def test_a_reserved_port_is_held_but_open_to_rank_0():
    with reserve_port() as port:
        with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
            stranger.bind(("127.0.0.1", port))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        with socket.create_server(("127.0.0.1", port)):
            socket.create_connection(("127.0.0.1", port)).close()


def test_two_jobs_cannot_choose_one_port_even_before_either_listens():
    with (
        reserve_port() as port,
        pytest.raises(LaunchError, match=f"port {port} is in use"),
        reserve_port(port),
    ):
        pass


def test_a_port_with_closing_connections_can_be_chosen_again():
    with (
        reserve_port() as port,
        socket.create_server(("127.0.0.1", port)) as server,
        socket.create_connection(("127.0.0.1", port)),
    ):
        server.accept()[0].close()  # The side that closes first lingers in TIME_WAIT.
    with reserve_port(port) as again:
        assert again == port
