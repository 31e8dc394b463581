"""How accurate the default settings are, taught over HTTP, in the cases that trouble an ELM."""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.accuracy.cases import Cases

CASES = (
    "streamed",
    "late_classes",
    "unlabeled",
    "uploads",
    "noisy_digits",
    "noisy_photos",
    "rectifier",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has cifar100_features.npz, mnist.npz and logits/")
    parser.add_argument("--noisy-features", type=Path, help="from benchmarks.noisy_features")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validation", action="store_true", help="leave the test rows unseen")
    args = parser.parse_args()
    figures = defaultdict(list)
    for case in args.cases:
        for seed in range(args.seeds):
            cases = Cases(args.data, args.noisy_features, seed, args.validation)
            for name, value in getattr(cases, case)():
                figures[name].append(value)
                print(f"seed {seed}: {name}: {value:.2f}", file=sys.stderr)
    print("| Figure, in percent or points | Mean | Least | Most |\n|---|---|---|---|")
    for name, values in figures.items():
        print(f"| {name} | {np.mean(values):.1f} | {min(values):.1f} | {max(values):.1f} |")


if __name__ == "__main__":
    main()
