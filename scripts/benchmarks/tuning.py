"""Runs `tune` on each workload, and checks its result in a new race against the default and --fast."""

import json
import subprocess
import sys

from benchmarks.harness import CPULAUNCH, FOREVER, PUBLISHED, Options, Variant, interleave, ratio, workload

DEFAULT_MODELS = PUBLISHED


def run(options: Options) -> None:
    print(f"\n`tune --budget {options.budget}`, at fp32 and one rank; then {options.rounds} rounds of a rerun\n")
    print(f"| workload | trials | result | confirmed gain | gain in the rerun | ÷ `--fast` |\n|{'---|' * 6}")
    for model in options.models:
        raw = options.folder / f"tune-{model}.json"
        flags = ["--budget", options.budget, "--no-save", "--json", str(raw)]
        command = [sys.executable, "-m", "cpulaunch", "tune", *flags, *workload(model), *FOREVER]
        subprocess.run(command, check=True, cwd=options.folder, stdout=sys.stderr)
        found = json.loads(raw.read_text())
        launches = {"default": [], "fast": ["--fast"], "tuned": found["flags"]}
        variants = {name: Variant([*CPULAUNCH, *flags]) for name, flags in launches.items()}
        runs = interleave(f"tuned-{model}", variants, options._replace(models=(model,)))[model]
        gain = "{speed:.2f} ({pairs} pairs)".format(**found["gain"]) if found["confirmed"] else "none"
        cells = [model, len(found["trials"]), " ".join(found["flags"]) or "the default", gain]
        cells += [f"{ratio(runs, 'tuned', baseline):.2f}" for baseline in ("default", "fast")]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
