"""Prints how many weights a second the installed kvpass quantises: time_quantiser.py int8|int4 THREADS"""

import sys
import time

import torch

from kvpass.frontend.quantise import quantise
from kvpass.planning.quantisation import AT_EXPORT

SHAPE = (14336, 4096)  # of Llama-3-8B's largest projections


def _seconds(matrix: torch.Tensor, weights: str) -> float:
    start = time.perf_counter()
    quantise("timed", matrix, AT_EXPORT[weights]).plane("codes")  # the scales and zeros are found with them
    return time.perf_counter() - start


def main(weights: str, threads: int) -> None:
    torch.set_num_threads(threads)
    matrix = (torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)) * SHAPE[1] ** -0.5).bfloat16()
    _seconds(matrix[:64], weights)  # torch's first calls are slow
    print(matrix.numel() / _seconds(matrix, weights))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
