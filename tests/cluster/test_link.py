import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from cpulaunch.cluster import network
from cpulaunch.cluster.link import Link
from cpulaunch.process.ports import Reservation


@pytest.mark.parametrize(("secret", "admitted"), [("ours", True), ("another job's", False)])
def test_only_the_jobs_own_agents_get_a_link(secret, admitted):
    def shake_hands(channel, secret, listening):
        link = Link(channel)
        try:
            return link.authenticate(secret, listening=listening)
        finally:
            link.close()

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(shake_hands, socket.socketpair(), ["ours", secret], [True, False]))
    assert results == [admitted, admitted]


def test_a_reserved_port_goes_to_no_other_job_but_can_be_listened_on():
    with (
        Reservation() as port,
        Reservation(port, or_any=True) as second,
        socket.create_server(("127.0.0.1", port)) as store,
    ):
        assert second != port == store.getsockname()[1]


def test_the_users_interface_is_kept():
    chosen = network.interface_variables("127.0.0.1", {"GLOO_SOCKET_IFNAME": "ib0"})
    assert list(chosen) == ["TP_SOCKET_IFNAME"] and chosen["TP_SOCKET_IFNAME"].startswith("lo")
