"""The kinds of `batches=`, in one form."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .._step.team import Team
from .batches import Minibatches

Signature = dict[str, Any]


class Batch(NamedTuple):
    arguments: tuple[Any, ...]
    weight: float
    """It is 0 on a rank that has run out of data before the others."""
    position: int
    ends_step: bool = False
    """Whether to step after it, even on fewer gradients than `accumulate`."""


NO_BATCH = Batch((), 1.0, 0)


class Feed:
    """This base class is for a run with no batches."""

    has_batches = False
    can_peek = True
    """Whether a batch that the run looks at, and then does not step on, is there to resume with."""
    is_repeatable = True
    """Whether a later call can go on in these batches by their position."""
    has_random_access = True
    """Whether `at` gives the batch at any position."""
    length: int | None = None
    per_epoch: int | None = None
    """If it is None, each step counts as an epoch."""
    steps_to_trust = 10
    """The losses of this many steps show how large a loss ordinarily is."""
    most_skips: float = 100
    """The run gives up after this many in a row."""

    def has_ended(self, position: int) -> bool:
        return self.length is not None and position >= self.length

    def signature(self) -> Signature | None:
        """Equal for feeds that give the same batches, as far as can be told."""
        return None

    def adopt_seed(self, saved: Signature | None) -> None:
        """Go on in the order of an earlier start of the same script."""

    def wind_on(self, position: int, kept: int) -> None:
        """Pass over the batches of an earlier start, but let `at` give the one at `kept`."""

    def put_back(self, batch: Batch, owner: object) -> None:
        """Keep a batch that callbacks stopped the run on, for the next feed of the same source."""

    def take_up(self, owner: object) -> None:
        """Begin with any batch that was put back for this owner."""

    def batches(self, position: int, wants_more: Callable[[], bool]) -> Iterator[Batch]:
        return itertools.repeat(NO_BATCH)

    def at(self, position: int) -> Batch:
        return next(self.batches(position, lambda: True))


class MinibatchFeed(Feed):
    """Each batch weighs as much as it has rows. Ranks end each epoch together."""

    has_batches, most_skips = True, float("inf")
    length: int
    per_epoch: int

    def __init__(self, source: Minibatches, team: Team) -> None:
        self._source, self.per_epoch = copy.copy(source), max(team.gather(source.per_epoch))
        self.length = self.per_epoch * max(team.gather(source.epochs))
        # One batch speaks for the rest only if it is a fair sample.
        is_fair = source.seed is not None or source.per_epoch == 1
        wanted = min(10, -(-32 // source.batch_size)) if is_fair else max(10, source.per_epoch)
        self.steps_to_trust = max(team.gather(wanted))

    def signature(self) -> Signature:
        names = "rows", "batch_size", "epochs", "seed"
        return {k: getattr(self._source, k) for k in names} | {"data": self._source.checksum()}

    def adopt_seed(self, saved: Signature | None) -> None:
        source, seed = self._source, (saved or {}).get("seed")
        if not source.has_chosen_seed and None not in (source.seed, seed):
            source.seed = seed

    def batches(self, position: int, wants_more: Callable[[], bool]) -> Iterator[Batch]:
        source, (epoch, within) = self._source, divmod(position, self.per_epoch)
        own = source.starting_at(epoch * source.per_epoch + min(within, source.per_epoch))
        for i in range(position, self.length):
            rows = min(source.batch_size, source.rows - i % self.per_epoch * source.batch_size)
            arguments = next(own, None) if rows > 0 else None
            yield Batch((), 0.0, i) if arguments is None else Batch(arguments, float(rows), i)


class IterableFeed(Feed):
    """Any other iterable, which is read once, from where it stands."""

    has_batches, can_peek, is_repeatable = True, False, False

    def __init__(self, source: Iterable[Any], team: Team) -> None:
        self._source, self._items, self._team = source, iter(source), team
        self.has_random_access = team.all(isinstance(source, list | tuple))
        lengths = team.gather(len(source) if isinstance(source, Sized) else -1)
        self.length = max(lengths) if min(lengths) >= 0 else None
        self.most_skips = 10_000 if self.length is None else float("inf")

    def signature(self) -> Signature:
        return {}

    def at(self, position: int) -> Batch:
        if not isinstance(self._source, list | tuple):
            return self._kept
        return _batch(self._source[position] if position < len(self._source) else _SPENT, position)

    def put_back(self, batch: Batch, owner: object) -> None:
        if isinstance(self._source, Iterator) and batch.weight:
            _unread[owner] = self._source, batch.arguments

    def take_up(self, owner: object) -> None:
        source, arguments = _unread.pop(owner, (None, ()))
        if source is self._source:
            self._items = itertools.chain([arguments], self._items)

    def wind_on(self, position: int, kept: int) -> None:
        passed = 0
        for passed, batch in enumerate(
            itertools.islice(self.batches(0, lambda: True), position), 1
        ):
            if passed == kept + 1:
                self._kept = batch
        if passed < position:
            raise ValueError(f"batches has {passed} items, but the saved run has taken {position}")

    def batches(self, position: int, wants_more: Callable[[], bool]) -> Iterator[Batch]:
        while wants_more():
            item = next(self._items, _SPENT)
            if self._team.all(item is _SPENT) if self._team.is_parallel else item is _SPENT:
                return
            yield _batch(item, position)
            position += 1


_SPENT = object()
_unread: WeakKeyDictionary[object, tuple[object, tuple[Any, ...]]] = WeakKeyDictionary()
"""For an optimizer, an iterator and the batch that was read from it but not stepped on."""


def _batch(item: Any, position: int) -> Batch:
    if item is _SPENT:
        return Batch((), 0.0, position)
    return Batch(tuple(item) if isinstance(item, tuple | list) else (item,), 1.0, position)


def feed_of(batches: Iterable[Any] | None, team: Team) -> Feed:
    if batches is None:
        return Feed()
    if isinstance(batches, Minibatches):
        return MinibatchFeed(batches, team)
    return IterableFeed(batches, team)
