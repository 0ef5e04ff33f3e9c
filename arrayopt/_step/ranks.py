"""How the processes of a parallel step add their sums, and agree to take it or to refuse it."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._arrays.errors import NonFiniteError
from .._backends.block import Block
from .._policy.settings import Numbers, Settings
from .._state.accumulation import Share
from .._state.state import State
from ..projections import needs_whole_arrays
from .blocks import Blocks
from .refusals import BadGradient

INLINE_VALUES = 62
"""What the first allreduce carries itself. More takes a second one."""


class Ranks:
    """For one step. Every exchange begins with an allreduce of one fixed size.

    So a rank that fails anywhere before the commit joins just one more exchange, which is the next
    that the others reach, and all of them then raise.
    """

    def __init__(self, comm: Any, is_sharded: bool, signature: object) -> None:
        self.comm, self.is_sharded, self._is_settled = comm, is_sharded, False
        self.signature = signature
        """What every rank must agree on at the next exchange."""

    def agree_on(
        self, state: State, settings: Settings, numbers: list[Numbers],
        share: Share | None, blocks: Blocks,
    ) -> None:  # fmt: skip
        """Note the step that is about to run."""
        for group in (settings.groups[cohort.group] for cohort in state.cohorts if cohort.moves):
            if self.is_sharded and (name := group.reach.array_function):
                raise ValueError(f"{name} needs whole arrays, so its rule cannot be sharded")
            if self.is_sharded and group.reach.draws_noise:
                raise ValueError(
                    f"{group.rule_name} cannot be sharded, as every piece would get the same noise"
                )
            if self.is_sharded and needs_whole_arrays(group.project):
                raise ValueError(f"{group.project!r} needs whole arrays, so it cannot be sharded")
        if blocks.checksum is None:
            blocks.checksum = _checksum(state, blocks.moving if self.is_sharded else ())
        given = [number for own in numbers for number in own if not callable(number)]
        self.signature = state.t, share, given, blocks.checksum

    def norms(self, pieces: ArrayLike) -> NDArray[np.float64]:
        """Of whole arrays, from those of each rank's pieces."""
        own = np.asarray(pieces, np.float64)
        with np.errstate(all="ignore"):  # one of the three scales keeps each square in range
            scales = np.array([[2.0**600], [1], [2.0**-600]])
            squares = self.add(np.ravel((scales * own.ravel()) ** 2))
            tiny, plain, huge = np.sqrt(squares.reshape(3, -1)) / scales
            whole = np.where(plain == math.inf, huge, np.where(plain < 1e-150, tiny, plain))
        return np.reshape(whole, own.shape)

    def confirm(self, norm: float | None) -> float | None:
        """The last exchange before the commit. It gives the whole gradient's norm."""
        whole = self.norms(norm or 0) if self.is_sharded else self.add([])
        self._is_settled = True
        return float(whole) if self.is_sharded and norm is not None else norm

    def fail(self, failure: Exception) -> None:
        """Tell the others, unless they know. A `BadGradient` has them all skip the step."""
        if not self._is_settled:
            self.add([], failure)

    def add(
        self, values: Sequence[float] | NDArray[np.float64], failure: Exception | None = None
    ) -> NDArray[np.float64]:
        """Add `values` over the ranks, unless one of them has failed."""
        own = np.zeros(2 + max(INLINE_VALUES, len(values)))
        own[:2] = failure is not None, zlib.crc32(repr((self.signature, len(values))).encode())
        own[2 : 2 + len(values)] = values
        total, cut = np.empty_like(own), 2 + INLINE_VALUES
        self.comm.Allreduce(own[:cut], total[:cut])
        if total[0]:
            self._share_failure(failure)
        elif total[1] != own[1] * self.comm.size:
            self._is_settled = True
            raise ValueError(
                "the ranks disagree on the step count, the policy, the paths or dtypes, or "
                + (
                    "the weight, or which gradients are None"
                    if self.is_sharded
                    else "the shapes or the starting values"
                )
            )
        elif len(own) > cut:
            self.comm.Allreduce(own[cut:], total[cut:])
        return total[2 : 2 + len(values)]

    def _share_failure(self, own: Exception | None) -> None:
        """Raise another rank's error. A rank with an error of its own raises that itself."""
        self._is_settled, is_error = True, not isinstance(own, BadGradient | None)
        kinds = (NonFiniteError, ValueError, TypeError, RuntimeError)
        kind = next((kind for kind in kinds if isinstance(own, kind)), RuntimeError)
        errors = self.comm.allgather((kind, str(own)) if is_error else None)
        for rank, error in enumerate([] if is_error else errors):
            if error:
                raise error[0](f"on rank {rank}: {error[1]}")
        if own is None:
            raise BadGradient


def _checksum(state: State, blocks: Sequence[Block]) -> int:
    """Of what holds for as long as the blocks do: each leaf's kind, and how far it lags the run."""
    lags = [(each.moves, each.steps - each.moves * state.since) for each in state.cohorts]
    leaves = [
        (path, each.dtype, each.rule, lags[state.cohort_of[each.position or 0]])
        for path, each in state.records.items()
    ]
    return zlib.crc32(repr((leaves, [list(block.members.rows) for block in blocks])).encode())
