#!/usr/bin/env python3
"""Runs CPython's and torch's own test suites under python, cpulaunch and cpulaunch --fast, and compares the outcomes.

    python scripts/suites.py [--quick] [SUITE ...]

Use the Python that has torch and cpulaunch. Debian keeps CPython's tests in libpython3.X-testsuite.
The status is 1 if a case ends differently, and is not one of those that docs/launch.md explains.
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
from xml.etree import ElementTree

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
WITH_TORCH = "import torch; torch.nn.Linear(1, 1)"
EXPLAINED = set()
ATTEMPTS = 3  # CPython's tests have time limits, which a busy machine misses
SUITE_SECONDS = 1800


def run_cpython(suite, launcher, folder, cases):
    name, _, with_torch = suite.partition("+")
    report, driver = folder / "report.xml", folder / "driver.py"
    driver.write_text(
        f"if __name__ == '__main__':\n    {WITH_TORCH if with_torch else 'pass'}\n"
        "    from test.libregrtest.main import main\n    main()\n"
    )
    method = name.partition("test_multiprocessing_")[2]
    if method:  # some releases do not install the modules that choose the start method
        (folder / f"{name}.py").write_text(
            f"from test._test_multiprocessing import install_tests_in_module_dict as install\n"
            f"install(globals(), {method!r})\n"
        )
    only = ["--testdir", folder] * bool(method) + [word for case in cases for word in ("--match", case)]
    run([*launcher, driver, "--junit-xml", report, *only, name], folder, report)
    return {
        case.get("name"): next((part.tag for part in case if not part.tag.startswith("system-")), "passed")
        for case in (ElementTree.parse(report).iter("testcase") if report.exists() else ())
        if case.get("name")
    }


def run_torch(suite, launcher, folder, quick):
    report = folder / "report.json"
    run(
        [*launcher, Path(__file__).resolve().with_name("torch_suites.py"), suite, report, *["--quick"] * quick],
        folder,
        report,
    )
    return json.loads(report.read_text()) if report.exists() else {}


def run(command, folder, report):
    with open(folder / "output", "w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        status = subprocess.run(
            command, cwd=folder, timeout=SUITE_SECONDS, start_new_session=True, **streams
        ).returncode
        if not report.exists():
            output.seek(0)
            print(f"{' '.join(map(str, command))} ended with status {status}:\n{output.read()[-2000:]}")


def outcomes(suite, quick, cases=()):
    """{launcher: {case: outcome}}. The launchers run side by side, since CPython's tests mostly sleep."""

    def under(launcher):
        with tempfile.TemporaryDirectory() as folder:
            if suite in TORCH:
                return run_torch(suite, launcher, Path(folder), quick)
            return run_cpython(suite, launcher, Path(folder), cases)

    with ThreadPoolExecutor(1 if suite in TORCH else len(LAUNCHERS)) as pool:
        return dict(zip(LAUNCHERS, pool.map(under, LAUNCHERS.values())))


def agree(wanted, found, exactly):
    """An outcome is a word, or numbers. Only --fast may round differently."""
    if exactly or not (isinstance(wanted, list) and isinstance(found, list) and len(wanted) == len(found)):
        return repr(wanted) == repr(found)
    return all(repr(a) == repr(b) or math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-4) for a, b in zip(wanted, found))


def differing(results):
    plain = results["python"]
    return sorted(
        case
        for case in set().union(*results.values())
        if not all(agree(plain.get(case), found.get(case), "--fast" not in name) for name, found in results.items())
    )


def compare(suite, quick):
    """Prints what differs, and returns whether all is well."""
    results = outcomes(suite, quick)
    for _ in range(ATTEMPTS - 1):
        # A launcher without results has crashed, which fewer cases might hide.
        if suite not in TORCH and all(results.values()) and (cases := set(differing(results)) - EXPLAINED):
            for launcher, again in outcomes(suite, quick, cases).items():
                results[launcher].update(again)
    cases = differing(results)
    print(f"{suite}: {len(results['python'])} cases, {len(cases)} differ", flush=True)
    for case in cases[:20]:
        found = "; ".join(f"{launcher}: {str(seen.get(case))[:100]}" for launcher, seen in results.items())
        print(f"  {case}{' (explained)' * (case in EXPLAINED)}: {found}", flush=True)
    return bool(results["python"]) and set(cases) <= EXPLAINED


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
