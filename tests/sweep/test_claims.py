import os
import subprocess
import sys
import time

from cpulaunch.sweep import claims
from tests.running import wait_until

COUNTS = """
import os, sys
from cpulaunch.sweep import claims
for _ in range(40):
    with claims.held("claim"):
        count = int(open("count").read())
        with open("count", "w") as file:
            file.write(str(count + 1))
        if count % 25 == 24:
            os._exit(0)
"""


def test_one_holds_it_at_a_time_though_holders_die(tmp_path):
    (tmp_path / "count").write_text("0")
    for process in [subprocess.Popen([sys.executable, "-c", COUNTS], cwd=tmp_path) for _ in range(3)]:
        assert process.wait() == 0
    count = int((tmp_path / "count").read_text())
    assert count >= 50 and len(list(tmp_path.glob("claim.*"))) == count // 25


def test_a_silent_owner_on_another_node_loses_its_claim_and_a_heartbeat_keeps_it(tmp_path, monkeypatch):
    name, long_ago = str(tmp_path / "run"), time.time() - 2 * claims.LEASE_SECONDS
    first = claims.take(name)
    (tmp_path / "run.0").write_text("another node 999999999\n")
    assert claims.take(name) is None
    os.utime(f"{name}.0", (long_ago, long_ago))
    second = claims.take(name)
    assert second.is_ours() and not first.is_ours()
    first.release()
    os.utime(f"{name}.1", (long_ago, long_ago))
    monkeypatch.setattr(claims, "HEARTBEAT_SECONDS", 0.01)
    second.keep_alive()
    wait_until(lambda: os.path.getmtime(f"{name}.1") > long_ago + 1)
    assert claims.take(name) is None
    second.release()
    assert claims.take(name)
