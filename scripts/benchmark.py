#!/usr/bin/env python3
"""Measures cpulaunch against plain python and its peers on this machine. Run it on an idle one.

    python scripts/benchmark.py [SUITE ...]

Use the Python that has torch and cpulaunch. docs/benchmarks.md describes each suite.
"""

import argparse
from importlib import import_module
from pathlib import Path

from benchmarks.harness import MODELS, SCRIPTS, Options

# Each is a module of benchmarks/ with `run(options)`, and with DEFAULT_MODELS unless those are train.py's.
SUITES = (
    "published",
    "shares",
    "precision",
    "learning",
    "agents",
    "single",
    "loss",
    "contention",
    "memory",
    "startup",
    "split",
    "sockets",
    "ddp",
    "allreduce",
    "nodes",
    "sweep",
    "tuning",
    "verdicts",
    "watching",
)


def names(text):
    return tuple(name.lstrip("-") for name in text.split(",") if name)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="timed in each run")
    parser.add_argument("--models", type=names, default=(), help=f"of {','.join(SCRIPTS)}")
    parser.add_argument("--only", type=names, default=(), help="only these variants, beside the baselines")
    parser.add_argument("--budget", default="5m", help="of each tune")
    parser.add_argument("--folder", type=Path, default=Path("benchmark-results"), help="for raw results")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES) | set(args.models) - {*SCRIPTS, "smollm"}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    args.folder.mkdir(parents=True, exist_ok=True)
    options = Options(args.rounds, args.seconds, args.models, args.only, args.budget, args.folder.resolve())
    for suite in args.suites or SUITES:
        print(f"\n## {suite}", flush=True)
        module = import_module(f"benchmarks.{suite}")
        module.run(options._replace(models=args.models or getattr(module, "DEFAULT_MODELS", MODELS)))


if __name__ == "__main__":
    main()
