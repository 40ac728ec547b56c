#!/usr/bin/env python3
"""Measures cpulaunch against plain python and its peers on this machine. Run it on an idle one.

    python scripts/benchmark.py [SUITE ...]

Use the Python that has torch and cpulaunch. docs/benchmarks.md describes each suite.
"""

import argparse
from importlib import import_module
from pathlib import Path

from benchmarks.harness import MODELS, REAL_MODELS, Options

SUITES = ("startup", "tuning", "single", "loss", "memory", "ddp", "nodes", "verdicts", "watching")


def names(text):
    return tuple(filter(None, text.split(",")))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="timed in each run")
    parser.add_argument("--models", type=names, default=MODELS, help=f"of {','.join(MODELS + REAL_MODELS)}")
    parser.add_argument("--only", type=names, default=(), help="only these variants, beside the baselines")
    parser.add_argument("--budget", default="5m", help="of each tune")
    parser.add_argument("--folder", type=Path, default=Path("benchmark-results"), help="for raw results")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES) | set(args.models) - {*MODELS, *REAL_MODELS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    args.folder.mkdir(parents=True, exist_ok=True)
    options = Options(args.rounds, args.seconds, args.models, args.only, args.budget, args.folder.resolve())
    for suite in args.suites or SUITES:
        print(f"\n## {suite}", flush=True)
        import_module(f"benchmarks.{suite}").run(options)


if __name__ == "__main__":
    main()
