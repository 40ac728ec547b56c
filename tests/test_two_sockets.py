import subprocess
import sys
from pathlib import Path

import pytest

RIG = Path(__file__).parents[1] / "scripts" / "rigs" / "two_sockets.py"
NOT_INSTALLED = 77


def test_each_rank_keeps_to_its_socket_on_a_real_kernel():
    done = subprocess.run([sys.executable, RIG, "--timeout", "400"], capture_output=True, text=True)
    if done.returncode == NOT_INSTALLED:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("ok  ") == 3
