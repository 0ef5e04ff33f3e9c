"""Microseconds for Adam on 1,000 random rows, different at each step, of a float32 table with 64
columns."""

import itertools

import numpy as np
import torch

import arrayopt as ao

from .timing import Step, print_header, print_row, race, random_arrays


def contenders(rows: int) -> dict[str, Step]:
    table, values = random_arrays([(rows, 64), (1000, 64)], 0)
    draws = np.random.default_rng(0).integers(rows, size=(2000, 1000))
    opt, ours = ao.Optimizer(ao.Adam()), itertools.cycle([ao.Rows(draw, values) for draw in draws])
    for _ in draws:  # so that neither pays for first touching its state
        opt.step(table, next(ours))

    tensor, dense = torch.tensor(table), torch.tensor(values)
    sparse_adam = torch.optim.SparseAdam([tensor])
    theirs = itertools.cycle(
        [
            torch.sparse_coo_tensor(
                torch.tensor(draw)[None], dense, table.shape, check_invariants=False
            )
            for draw in draws
        ]
    )

    def with_torch() -> None:
        tensor.grad = next(theirs)
        sparse_adam.step()

    return {"arrayopt": lambda: opt.step(table, next(ours)), "torch": with_torch}


def main() -> None:
    print_header("rows in the table", "arrayopt", "torch SparseAdam", "ratio")
    for rows in (100_000, 1_000_000):
        ours, theirs = race(contenders(rows)).values()
        print_row(f"{rows:,}", ours, theirs, theirs / ours)
