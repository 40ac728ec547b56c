"""Runs one of CPython's test suites, and records each outcome for suites.py.

cpython_suites.py SUITE[+torch] OUT.json [CASE ...]
"""

import faulthandler
import json
import os
import signal
import sys
import unittest
from pathlib import Path

from test import support

CASE_SECONDS = 120

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores it
    support.use_resources, support.verbose = [], 0
    NAME, _, WITH_TORCH = sys.argv[1].partition("+")
    os.environ["START_METHOD"] = NAME.partition("test_multiprocessing_")[2]
# Some releases do not install the modules that choose a start method. Spawned children need the classes too.
if os.environ["START_METHOD"]:
    from test._test_multiprocessing import install_tests_in_module_dict

    install_tests_in_module_dict(globals(), os.environ["START_METHOD"])


class Result(unittest.TestResult):
    def startTest(self, test):
        faulthandler.dump_traceback_later(CASE_SECONDS, exit=True)
        super().startTest(test)


def flattened(suite):
    for member in suite:
        yield from flattened(member) if isinstance(member, unittest.TestSuite) else [member]


def main():
    if WITH_TORCH:
        import torch

        torch.nn.Linear(1, 1)
    suite = unittest.defaultTestLoader.loadTestsFromName("__main__" if os.environ["START_METHOD"] else f"test.{NAME}")
    cases = [case for case in flattened(suite) if case.id() in sys.argv[3:] or not sys.argv[3:]]
    outcomes = {case.id(): "passed" for case in cases}
    result = unittest.TestSuite(cases).run(Result())
    for outcome, found in (("skipped", result.skipped), ("failed", result.failures + result.errors)):
        outcomes.update({getattr(case, "test_case", case).id(): outcome for case, _ in found})
    Path(sys.argv[2]).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
