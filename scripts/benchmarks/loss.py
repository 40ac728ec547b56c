"""The loss after a fixed number of steps, which a default launch must not change."""

from benchmarks.harness import CPULAUNCH, MODELS, PYTHON, Options, run_once, workload

STEPS = 10


def run(options: Options) -> None:
    models = [model for model in options.models if model in MODELS]
    launcher = (*CPULAUNCH, "--profile", "none")
    print(f"\nLoss after {STEPS} timed steps\n\n| | {' | '.join(models)} |\n|{'---|' * (len(models) + 1)}")
    for name, command in (("python", PYTHON), ("cpulaunch", launcher), ("--fast", (*launcher, "--fast"))):
        losses = [run_once([*command, *workload(model), "--steps", str(STEPS)])["loss"] for model in models]
        print(f"| {name} | {' | '.join(f'{loss:.6f}' for loss in losses)} |", flush=True)
