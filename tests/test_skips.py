"""In CI, a test that does not run is a failure."""

import re
import sys

from tests.machines import write
from tests.running import REPOSITORY

TESTS = """
import pytest
def test_in_the_body(): pytest.skip("needs tmux")
@pytest.mark.skip(reason="needs root")
def test_by_a_mark(): pass
def test_expected(): pytest.skip("needs an AMD processor")
"""


def test_only_expected_skips_pass(launch, tmp_path):
    write(tmp_path, {"test_a.py": TESTS, "test_b.py": "import pytest; pytest.importorskip('absent')"})
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--continue-on-collection-errors", "-q"]
    variables = {"PYTHONPATH": str(REPOSITORY), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    strict, usual = (launch(*flags, command=command, env=variables) for flags in (["--fail-on-skip"], []))
    assert (strict.status, usual.status) == (1, 0)
    assert re.search(r"1 failed, 1 skipped, .*2 errors", strict.out)
