import json
import subprocess
import sys

import numpy as np
import pytest

from tests.hook.fast import convergence


def test_models_learn_real_data_as_well_under_fast(tmp_path):
    from sklearn.datasets import load_digits

    digits, path = load_digits(), tmp_path / "digits.npz"
    np.savez(path, images=digits.images, labels=digits.target)
    command = [sys.executable, "-m", "cpulaunch", "--quiet", "--fast", "--threads", "1", convergence.__file__, path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    fast, plain = json.loads(done.stdout), convergence.results(path)
    assert {"attention", "dropout", "gelu", "rnn", "softmax"} <= set(fast["ran"])
    assert fast["digits"] > 0.93 and fast["digits"] == pytest.approx(plain["digits"], abs=0.03)
    assert fast["text"] < 0.85 and fast["text"] == pytest.approx(plain["text"], abs=0.01)
