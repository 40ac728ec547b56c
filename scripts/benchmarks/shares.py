"""A step's serial share, which bounds the gain from many cores, and how near it comes to the machine's limit."""

import statistics

from benchmarks.harness import CPULAUNCH, FOREVER, PUBLISHED, WORKLOADS, Options, Variant, chosen, run_once, workload

DEFAULT_MODELS = PUBLISHED
ROWS = {"serial": "serial", "limit": "of the limit"}


def run(options: Options) -> None:
    launcher = (*CPULAUNCH, "--profile", "none", "--threads", "2", "--spin", "0")
    variants = {"cpulaunch": Variant(launcher), "--fast": Variant((*launcher, "--fast"))}
    print(f"\nShares of a step on two threads\n\n| | {' | '.join(options.models)} | median |")
    print("|" + "---|" * (len(options.models) + 2))
    for label, variant in chosen(variants, options).items():
        command = [*variant.command, str(WORKLOADS / "step_shares.py"), str(options.seconds)]
        runs = [
            [run_once([*command, *workload(model), *FOREVER]) for _ in range(options.rounds)]
            for model in options.models
        ]
        for key, title in ROWS.items():
            shares = [statistics.median(result[key] for result in rounds) for rounds in runs]
            cells = " | ".join(f"{share:.1%}" for share in [*shares, statistics.median(shares)])
            print(f"| {label}: {title} | {cells} |", flush=True)
