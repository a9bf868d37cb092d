"""Measure how often a run claims a gain on traces whose modes differ only by noise.

usage: python -m benchmarks.noise [DATA_SETS]
"""

import sys

import pandas as pd

from benchmarks.common import print_header, print_row
from tests.trials import count_noise_claims

CASES = [(60, 3, 0.3), (500, 6, 0.2), (500, 6, 1.0)]  # request count, mode count, sigma of the log-normal noise


def main(data_set_count):
    for case_index, case in enumerate(CASES):
        first_seed = case_index * data_set_count
        claims = pd.DataFrame([count_noise_claims(*case, first_seed + offset) for offset in range(data_set_count)])
        if case_index == 0:
            print_header("Requests", "Modes", "Noise", *claims.columns, "Any claim")
        print_row(*case, *claims.sum(), f"{claims.any(axis='columns').sum()} of {data_set_count}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
