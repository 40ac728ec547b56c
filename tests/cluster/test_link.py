import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from cpulaunch.cluster import network
from cpulaunch.cluster.link import Link
from cpulaunch.cluster.relay import Relay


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
    with network.reserve_port() as first:
        port = first.getsockname()[1]
        with network.reserve_port(port) as second, socket.create_server(("127.0.0.1", port)) as store:
            assert second.getsockname()[1] != port == store.getsockname()[1]


def test_the_users_interface_is_kept():
    chosen = network.interface_variables("127.0.0.1", {"GLOO_SOCKET_IFNAME": "ib0"})
    assert list(chosen) == ["TP_SOCKET_IFNAME"] and chosen["TP_SOCKET_IFNAME"].startswith("lo")


def test_lines_of_two_nodes_are_not_mixed(capfd):
    script = 'for i in 1 2 3; do printf "$0"; sleep 0.02; printf "$0\\n"; done; printf "last $0" >&2'
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        subprocess.Popen(["sh", "-c", script, "a"], **pipes) as a,
        subprocess.Popen(["sh", "-c", script, "b"], **pipes) as b,
    ):
        relay = Relay([a, b])
        relay.start()
        relay.join()
    assert sorted(capfd.readouterr().out.split()) == ["aa"] * 3 + ["bb"] * 3
    assert relay.last_error == {a.pid: "last a", b.pid: "last b"}
