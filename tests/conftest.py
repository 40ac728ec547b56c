import os
import re
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.running import Run

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=150,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_INHERITED = (
    "OMP_",
    "MKL_",
    "KMP_",
    "GOMP_",
    "CPULAUNCH_",
    "SLURM_",
    "PBS_",
    "PET_",
    "MALLOC_",
    "GLIBC_TUNABLES",
    "LD_PRELOAD",
)


# No machine has every processor, and users need not have micromamba.
_EXPECTED_SKIP = re.compile("processor|x86-64|needs micromamba", re.IGNORECASE)


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="for CI, which installs all that the tests need")


def _fail_if_unexpected(report, config):
    if report.skipped and isinstance(report.longrepr, tuple) and config.getoption("--fail-on-skip"):
        reason = report.longrepr[2]
        if not _EXPECTED_SKIP.search(reason):
            report.outcome, report.longrepr = "failed", f"an unexpected skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_if_unexpected((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _fail_if_unexpected((yield), collector.config)


@pytest.fixture(scope="session", autouse=True)
def _clean_environment(tmp_path_factory):
    """The tests' results must not depend on the shell that runs them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(_INHERITED)]:
            patch.delenv(name)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _signals_are_heard():
    """nohup and `&` ignore signals, and jobs would inherit that. A handler is not inherited."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else lambda *_: None)


@pytest.fixture
def launch(tmp_path):
    """`launch(*words, script=SOURCE)` starts cpulaunch in `tmp_path`, where SOURCE is job.py. See `Run`."""
    started = []

    def start(*words, **options):
        started.append(Run(tmp_path, len(started), words, **options))
        return started[-1]

    yield start
    for run in started:
        run.close()
