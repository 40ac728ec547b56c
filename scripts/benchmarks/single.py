"""One process: throughput and peak memory against plain python and run_cpu."""

from benchmarks.harness import CPULAUNCH, PYTHON, Options, Variant, interleave, print_ratios
from benchmarks.peers import installed_libraries, run_cpu
from cpulaunch.planner.features import holds_mkl_back
from cpulaunch.probe.root import Root
from cpulaunch.probe.topology import online_cpus, read_machine


def run(options: Options) -> None:
    launcher = (*CPULAUNCH, "--profile", "none")
    variants = {"cpulaunch": Variant(launcher), "--fast": Variant((*launcher, "--fast"))}
    if holds_mkl_back(read_machine(Root(), online_cpus(Root()))):
        variants["--fast-mkl"] = Variant((*launcher, "--fast-mkl"))
    if all((options.folder / f"{model}.toml").exists() for model in options.models):
        variants["tuned"] = Variant((*CPULAUNCH, "--profile", str(options.folder / "{model}.toml")))
    for name in sorted({"jemalloc", "tcmalloc", "mimalloc"} & set(installed_libraries())):
        variants[name] = Variant((*launcher, "--allocator", name))
    variants = {
        name: variant for name, variant in variants.items() if name.lstrip("-") in (options.only or [name.lstrip("-")])
    }
    results = interleave("single", {"python": Variant(PYTHON), "run_cpu": run_cpu(options.folder), **variants}, options)
    print_ratios("Throughput, as a ratio to plain python", results, "python")
    print_ratios("Throughput, as a ratio to run_cpu", results, "run_cpu")
    if "cpulaunch" in variants:
        print_ratios("Throughput, as a ratio to cpulaunch's default", results, "cpulaunch")
    print_ratios("Peak RSS, as a ratio to plain python", results, "python", "peak_rss_mb")
