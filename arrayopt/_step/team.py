"""The processes of a run, and how they come to the same decisions."""

import contextlib
from collections.abc import Iterator
from typing import Any


class Team:
    """A process that runs alone is a team of one.

    Every exchange is an allgather, and one precedes each step. So a rank that fails joins just
    one more, which is the next that the others reach, and all of them then raise.
    """

    def __init__(self, comm: Any = None, parallel: str | None = None) -> None:
        self.comm, self.is_sharded, self.is_parallel = comm, parallel == "sharded", bool(parallel)
        self.rank: int = self.comm.rank if self.is_parallel else 0
        self.size: int = self.comm.size if self.is_parallel else 1
        self._shared: BaseException | None = None

    def gather[T](self, value: T) -> list[T]:
        if not self.is_parallel:
            return [value]
        replies = self.comm.allgather((value, None))
        for rank, (_, failure) in enumerate(replies):
            if failure:
                self._shared = failure[0](f"on rank {rank}: {failure[1]}")
                raise self._shared
        return [each for each, _ in replies]

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.is_parallel and error is not self._shared:
                self._shared, kinds = error, (KeyboardInterrupt, ValueError, TypeError, OSError)
                kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
                self.comm.allgather((None, (kind, f"{type(error).__name__}: {error}")))
            raise

    def any(self, condition: bool) -> bool:
        return any(self.gather(condition))

    def all(self, condition: bool) -> bool:
        return all(self.gather(condition))

    def first[T](self, value: T | None) -> T | None:
        """The lowest rank's that is not None."""
        return next((each for each in self.gather(value) if each is not None), None)

    def pieces(self, value: float) -> list[float]:
        """A value for each piece of the model."""
        return self.gather(value) if self.is_sharded else [value]

    def loss(self, own: float | None, weight: float) -> tuple[Any, float]:
        """The whole loss, and its weight.

        Data-parallel ranks each give a mean. Sharded ones give shares, or all the same whole.
        """
        given = [(loss, w) for loss, w in self.gather((own, weight)) if w]
        losses = [loss for loss, _ in given if loss is not None]
        total = weight if self.is_sharded else sum(w for _, w in given)
        if len(set(losses)) <= 1:
            return next(iter(losses), None), total
        if self.is_sharded:
            return sum(losses), total
        return sum(w / total * loss for loss, w in given if loss is not None), total
