"""--int16, and bf16 weights, against --fast in fp32, on the models that are mostly matrix products."""

from benchmarks.harness import CPULAUNCH, Options, Variant, chosen, interleave, print_ratios

DEFAULT_MODELS = ("bert", "gpt", "lora")


def run(options: Options) -> None:
    fast = (*CPULAUNCH, "--profile", "none", "--fast")
    variants = {"--fast --int16": Variant((*fast, "--int16")), "bf16": Variant(fast, {"WEIGHTS": "bfloat16"})}
    results = interleave("precision", {"--fast": Variant(fast), **chosen(variants, options)}, options)
    print_ratios("Throughput, as a ratio to --fast", results, "--fast")
