import json
from importlib.util import find_spec

import pytest

from .support import CPULAUNCH, HERE, run

FRAMEWORKS = ("transformers", "lightning")


@pytest.mark.skipif(not all(map(find_spec, FRAMEWORKS)), reason="needs transformers and lightning")
def test_two_ranks_of_the_trainer_and_lightning_save_plain_checkpoints(tmp_path):
    flags = "--ddp", "2", "--fast", "--workers", "1", "--persistent-workers"
    done = run([*CPULAUNCH, *flags, HERE / "frameworks.py", tmp_path, *FRAMEWORKS], tmp_path)
    seen = json.loads((tmp_path / "seen.json").read_text())
    for name in FRAMEWORKS:
        assert (seen[name]["channels_last"], seen[name]["fused"]) == (True, True), name
        assert set(seen[name]["saved_fused"]) == {None}
        assert all(contiguous for contiguous, _ in seen[name]["weights"].values())
    assert "goes on without" not in done.stderr
    assert "switched off" not in done.stderr
