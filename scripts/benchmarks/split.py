"""--split on the published models: forced and timed, against --fast alone."""

from benchmarks.harness import CPULAUNCH, PUBLISHED, Options, Variant, chosen, interleave, print_ratios

DEFAULT_MODELS = PUBLISHED


def run(options: Options) -> None:
    fast = (*CPULAUNCH, "--profile", "none", "--fast")
    variants = {"--split 2": Variant((*fast, "--split=2")), "--split": Variant((*fast, "--split=socket"))}
    results = interleave("split", {"--fast": Variant(fast), **chosen(variants, options)}, options)
    print_ratios("Throughput with --fast, as a ratio to --fast alone", results, "--fast")
    print_ratios("Peak RSS, as a ratio to --fast alone", results, "--fast", "peak_rss_mb")
