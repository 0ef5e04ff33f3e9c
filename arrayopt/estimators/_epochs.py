"""An estimator's epochs, in the terms of the training loop."""

from collections.abc import Callable, Iterator
from typing import Any

from .._arrays.types import Tree
from ..driver.batches import Minibatches
from ..driver.callbacks import EarlyStopping
from ..driver.feeds import Batch, Feed, Signature
from ..driver.run import Run


class EpochFeed(Feed):
    """A step never spans two epochs, so that `fit` equals as many calls of `partial_fit`.

    A batch's last argument is its share of the rows of its step.
    """

    has_batches, most_skips = True, float("inf")
    is_repeatable = has_random_access = False
    length: int
    per_epoch: int

    def __init__(self, new_epoch: Callable[[], Minibatches], epochs: int, accumulate: int) -> None:
        self._new_epoch, self._first, self._accumulate = new_epoch, new_epoch(), accumulate
        self.per_epoch, self.length = len(self._first), epochs * len(self._first)

    def signature(self) -> Signature:
        return {}

    def batches(self, position: int, wants_more: Callable[[], bool]) -> Iterator[Batch]:
        rows, size = self._first.rows, self._first.batch_size
        step_size = size * self._accumulate
        for first in range(0, self.length, self.per_epoch):
            for i, arguments in enumerate(self._new_epoch() if first else self._first):
                own, before = min(size, rows - i * size), i // self._accumulate * step_size
                share = own / min(step_size, rows - before)
                yield Batch((*arguments, share), float(own), first + i, i + 1 == self.per_epoch)


class EpochMonitor(EarlyStopping):
    """scikit-learn's rule for stopping. It fills in the model's curves."""

    def __init__(self, model: Any, samples: int, score: Callable[[Tree], float] | None) -> None:
        mode: Any = "max" if score else "min"
        super().__init__(score, tol=model.tol, restore_best=bool(score), mode=mode)
        self.patience, self._model, self._samples = model.n_iter_no_change + 1, model, samples
        self.to_beat: Tree = None
        """Weights from an earlier fit, which stay unless an epoch scores higher."""

    def start(self, run: Run) -> None:
        super().start(run)
        self._model.n_iter_, self._first_epoch = 0, 0 if run.has_batches else run.epoch
        if self.validation and self.to_beat:
            self._model.best_validation_score_ = score = self.validation(self.to_beat)
            self.memory.update(best=-score, x=self.to_beat)

    def value(self, run: Run, mean_loss: float) -> float:
        model, epoch = self._model, run.epoch - self._first_epoch
        model.t_ += (epoch - model.n_iter_) * self._samples
        model.n_iter_, model.loss_ = epoch, mean_loss
        model.loss_curve_.append(mean_loss)
        if model.verbose:
            print(f"Iteration {model.n_iter_}, loss = {mean_loss:.8f}")
        value = super().value(run, mean_loss)
        if self.validation:
            model.validation_scores_.append(value)
            if model.verbose:
                print(f"Validation score: {value:f}")
        return value

    def count(self, run: Run, value: float) -> bool:
        if (is_best := super().count(run, value)) and self.validation:
            self._model.best_validation_score_ = value
        return is_best
