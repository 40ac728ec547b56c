#!/usr/bin/env python3
"""Runs CPython's and torch's own test suites under python, cpulaunch and cpulaunch --fast, and compares the outcomes.

    python scripts/suites.py [--quick] [SUITE ...]

Use the Python that has torch and cpulaunch. Debian keeps CPython's tests in libpython3.X-testsuite.
The status is 1 if a case ends differently, other than those in EXPLAINED.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

LAUNCHERS = {
    "python": [sys.executable],
    "cpulaunch": [sys.executable, "-m", "cpulaunch", "--quiet"],
    "cpulaunch --fast": [sys.executable, "-m", "cpulaunch", "--quiet", "--fast"],
}
CPYTHON = (
    "test_subprocess",
    "test_threading",
    "test_signal",
    *(f"test_multiprocessing_{method}" for method in ("fork", "forkserver", "spawn")),
)
TORCH = ("module_db", "optim_db")
# Most of the hook starts with torch, so CPython's suites run once without it and once beside a model.
SUITES = (*CPYTHON, *(f"{name}+torch" for name in CPYTHON), *TORCH)
QUICK = ("test_subprocess", "test_threading", "test_threading+torch", *TORCH)
# The memory guard's thread runs in a forked child too.
EXPLAINED = {("test_threading+torch", "test.test_threading.ThreadJoinOnShutdown.test_clear_threads_states_after_fork")}
ATTEMPTS = 3  # CPython's tests have time limits, which a busy machine misses


def run(launcher, suite, arguments):
    """{case: outcome}. Nothing if the process crashes, also at its exit."""
    driver = Path(__file__).resolve().with_name("torch_suites.py" if suite in TORCH else "cpython_suites.py")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+", errors="replace") as output:
        report = Path(folder, "outcomes.json")
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        command = [*LAUNCHERS[launcher], driver, suite, report, *arguments]
        if status := subprocess.call(command, cwd=folder, **streams):
            output.seek(0)
            print(f"{suite} under {launcher} ended with status {status}:\n{output.read()[-2000:]}")
            return {}
        return json.loads(report.read_text())


def outcomes(suite, arguments):
    """{launcher: {case: outcome}}. CPython's tests mostly sleep, so there the launchers run side by side."""
    with ThreadPoolExecutor(1 if suite in TORCH else len(LAUNCHERS)) as pool:
        return dict(zip(LAUNCHERS, pool.map(lambda launcher: run(launcher, suite, arguments), LAUNCHERS)))


def agree(wanted, found, exactly):
    """An outcome is a word, or numbers. Only --fast may round differently."""
    if exactly or not (isinstance(wanted, list) and isinstance(found, list) and len(wanted) == len(found)):
        return repr(wanted) == repr(found)
    return all(repr(a) == repr(b) or math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-4) for a, b in zip(wanted, found))


def differing(suite, results):
    plain = results["python"]
    return sorted(
        case
        for case in set().union(*results.values())
        if (suite, case) not in EXPLAINED
        and not all(agree(plain.get(case), found.get(case), "--fast" not in name) for name, found in results.items())
    )


def compare(suite, quick):
    """Prints what differs, and returns whether all is well."""
    results = outcomes(suite, ["--quick"] if quick and suite in TORCH else [])
    for _ in range(ATTEMPTS - 1):
        # A launcher without results has crashed, which fewer cases might hide.
        if suite not in TORCH and all(results.values()) and (cases := differing(suite, results)):
            for launcher, again in outcomes(suite, cases).items():
                results[launcher].update(again)
    cases = differing(suite, results)
    print(f"{suite}: {len(results['python'])} cases, {len(cases)} differ", flush=True)
    for case in cases[:20]:
        found = "; ".join(f"{launcher}: {str(seen.get(case))[:100]}" for launcher, seen in results.items())
        print(f"  {case}: {found}", flush=True)
    return bool(results["python"]) and not cases


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--quick", action="store_true", help="the part that CI runs")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    suites = args.suites or (QUICK if args.quick else SUITES)
    if set(suites) - set(TORCH) and not (find_spec("test") and find_spec("test.test_subprocess")):
        parser.error("this Python lacks CPython's tests; on Debian, install libpython3.X-testsuite")
    failed = [suite for suite in suites if not compare(suite, args.quick)]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
