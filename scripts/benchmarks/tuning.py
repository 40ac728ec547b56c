"""Runs `tune` on each workload, and leaves FOLDER/MODEL.toml for the suite `single` to measure."""

import json
import subprocess
import sys

from benchmarks.harness import Options, workload

FOREVER = "86400"


def run(options: Options) -> None:
    print(f"\n`tune --budget {options.budget}`, at fp32 and one rank\n")
    print("| workload | trials | candidate | gain on fresh runs | saved |\n|---|---|---|---|---|")
    for model in options.models:
        profile, raw = options.folder / f"{model}.toml", options.folder / f"tune-{model}.json"
        profile.write_text("version = 1\n")  # Stays empty, and so means the default, where no gain is real.
        profile.chmod(0o644)
        flags = ["--budget", options.budget, "--profile", str(profile), "--json", str(raw)]
        command = [sys.executable, "-m", "cpulaunch", "tune", *flags, *workload(model), "--seconds", FOREVER]
        subprocess.run(command, check=True, cwd=options.folder, stdout=sys.stderr)
        found = json.loads(raw.read_text())
        gain = found["gain"] and "{speed:.2f}, at least {low:.2f} ({pairs} pairs)".format(**found["gain"])
        cells = [model, len(found["trials"]), " ".join(found["candidate"]) or "none", gain or ""]
        print(f"| {' | '.join(map(str, cells))} | {'yes' if found['confirmed'] else 'no'} |", flush=True)
