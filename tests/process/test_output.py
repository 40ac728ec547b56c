import math
import selectors
import socket
import subprocess

from cpulaunch.process.output import Relay, Stream
from tests.running import wait_until


def test_lines_of_two_nodes_are_not_mixed(capfd):
    script = 'for i in 1 2 3; do printf "$0"; sleep 0.02; printf "$0\\n"; done; printf "last $0" >&2'
    with selectors.DefaultSelector() as selector:
        relay, errors, nodes = Relay(selector, wake=-1), [], []
        for name in "ab":
            (out, their_out), (err, their_err) = socket.socketpair(), socket.socketpair()
            with their_out, their_err:
                nodes.append(subprocess.Popen(["sh", "-c", script, name], stdout=their_out, stderr=their_err))
            errors.append(Stream(relay.stderr, remote=True))
            relay.add(out.detach(), Stream(relay.stdout, remote=True))
            relay.add(err.detach(), errors[-1])
        while selector.get_map():
            for key, _ in selector.select():
                key.data()
            assert relay.poll() == math.inf  # half a line waits for its end
    assert [node.wait() for node in nodes] == [0, 0]
    wait_until(lambda: not relay.backlog)
    assert sorted(capfd.readouterr().out.split()) == ["aa"] * 3 + ["bb"] * 3
    assert [stream.last_lines() for stream in errors] == [["last a"], ["last b"]]
