"""One process on the models of train.py: --fast and each allocator, against run_cpu and the default."""

from benchmarks.harness import CPULAUNCH, PYTHON, Options, Variant, chosen, interleave, print_ratios
from benchmarks.peers import installed_libraries, run_cpu


def run(options: Options) -> None:
    launcher = (*CPULAUNCH, "--profile", "none")
    variants = {"python": Variant(PYTHON), "--fast": Variant((*launcher, "--fast"))}
    for name in ("glibc", *sorted({"jemalloc", "mimalloc", "tcmalloc"} & set(installed_libraries()))):
        variants[name] = Variant((*launcher, "--allocator", name))
    baselines = {"run_cpu": run_cpu(options.folder), "cpulaunch": Variant(launcher)}
    results = interleave("single", {**baselines, **chosen(variants, options)}, options)
    print_ratios("Throughput, as a ratio to run_cpu", results, "run_cpu")
    print_ratios("Throughput, as a ratio to cpulaunch's default", results, "cpulaunch")
    print_ratios("Peak RSS, as a ratio to run_cpu", results, "run_cpu", "peak_rss_mb")
