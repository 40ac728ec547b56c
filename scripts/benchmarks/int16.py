"""--int16 against --fast alone, on the models that are mostly matrix products."""

from benchmarks.harness import CPULAUNCH, Options, Variant, interleave, print_ratios

DEFAULT_MODELS = ("bert", "gpt", "lora")


def run(options: Options) -> None:
    fast = (*CPULAUNCH, "--profile", "none", "--fast")
    results = interleave("int16", {"--fast": Variant(fast), "--fast --int16": Variant((*fast, "--int16"))}, options)
    print_ratios("Throughput, as a ratio to --fast", results, "--fast")
