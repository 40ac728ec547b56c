"""A million steps that do nothing but take a sample from a DataLoader: all that is left is overhead."""

import argparse
import time

from torch.utils.data import DataLoader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    args = parser.parse_args()
    start = time.process_time()
    for step in DataLoader(range(1, args.steps + 1), batch_size=None):
        if step % (args.steps // 10) == 0:
            print(f"step {step}", flush=True)
    print(f"RESULT us_per_step={(time.process_time() - start) / args.steps * 1e6:.3f}", flush=True)
    time.sleep(0.5)  # for whoever reads the memory after the last step


if __name__ == "__main__":
    main()
