"""Peak memory over a long run with varying batch shapes."""

from benchmarks.harness import CPULAUNCH, PYTHON, WORKLOADS, Options, run_once

STEPS = 900


def run(options: Options) -> None:
    print(f"\nPeak RSS in MB after each third of {STEPS} steps\n\n| | | first | second | last |\n|---|---|---|---|---|")
    for kind in ("text", "images"):
        for name, launcher in (("python", PYTHON), ("cpulaunch", CPULAUNCH)):
            peaks = run_once([*launcher, str(WORKLOADS / "varying_shapes.py"), kind, str(STEPS)])
            print(f"| {kind} | {name} | {' | '.join(f'{peak:.0f}' for peak in peaks.values())} |", flush=True)
