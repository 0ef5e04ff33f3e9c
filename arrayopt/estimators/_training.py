"""How the classifier and the regressor are trained."""

import functools
import math
import warnings
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import _check_sample_weight, validate_data

from .._arrays.dtypes import dtype_name
from .._arrays.libraries import NUMPY, Library, library_of
from .._arrays.types import Array, Tree
from .._ending import Ending, Status
from .._optimizer import Optimizer
from .._policy.fields import own_copy
from .._policy.policy import Policy, check_policy_argument, unwrapped
from .._step.team import Team
from ..driver.audience import Audience
from ..driver.batches import minibatches, row_taker
from ..driver.feeds import Feed
from ..driver.loop import Loop
from ..driver.objective import Objective
from ..driver.points import copy_of
from ..driver.resuming import kept_on_error, leave, resumed_loop
from ..driver.searching import solver_for
from ..driver.signals import Signals
from ..driver.solver import GradientSolver
from ..rules import Adam
from ._base import BaseMLP, on_host
from ._epochs import EpochFeed, EpochMonitor
from ._network import initial_layers
from ._penalty import fuse_penalty

ADVICE = "Scale the data, or give the optimizer a lower lr or a clip_norm."


class TrainedMLP(BaseMLP):
    _mean_weight: float | None = None
    """Of the samples so far."""

    def _targets(self, y: Any, is_fresh: bool, classes: Any) -> Array:
        """`y` as a matrix of numbers. On a fresh start this also sets `out_activation_`."""
        raise NotImplementedError

    def _class_weights(self, y: Any, weights: Any, is_partial: bool) -> Any:
        """The weights of the samples, with those of their classes."""
        return weights

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from a new start or, with `warm_start`, from the last weights and state."""
        is_fresh = not (self.warm_start and self.__sklearn_is_fitted__())
        loop, ending = self._train(X, y, sample_weight, is_fresh, False, None)
        if how := loop.blow_up():
            warnings.warn(f"The fit blew up: {how}. {ADVICE}", ConvergenceWarning, stacklevel=2)
        elif ending.status in (Status.STALLED, Status.WRONG_GRADIENT):
            pass  # at a kink of relu, which is where such a network's minima are
        elif not (ending.is_plateau or ending.has_converged):
            message = f"max_iter={self.max_iter} epochs ended before the training converged"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any) -> Self:
        if self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        self._train(X, y, sample_weight, not self.__sklearn_is_fitted__(), True, classes)
        return self

    def _train(
        self, X: Any, y: Any, sample_weight: Any, is_fresh: bool, is_partial: bool, classes: Any
    ) -> tuple[Loop, Ending]:
        hidden = self._check_parameters()
        policy = Adam() if self.optimizer is None else self.optimizer
        check_policy_argument(policy, "partial_fit" if is_partial else "")
        if policy.searches and self.batch_size != "auto":
            name = type(policy).__name__
            raise ValueError(f'{name} takes the full batch, so batch_size must be "auto"')
        X, y = validate_data(
            self, X, on_host(y), accept_sparse="csr", multi_output=True, reset=is_fresh,
            dtype=self._dtypes(X, is_fresh),
        )  # fmt: skip
        if is_fresh and self.__sklearn_is_fitted__():
            del self.coefs_  # a failure from here on must not leave the last model half there
        targets = self._targets(y, is_fresh, classes)
        weights = None
        if sample_weight is not None:
            weights = _check_sample_weight(
                on_host(sample_weight), targets, ensure_non_negative=True
            )
        with np.errstate(divide="ignore"):
            weights = self._class_weights(y, weights, is_partial)
        units = [X.shape[1], *hidden, targets.shape[1]]
        if not is_fresh and units[1:] != [coef.shape[1] for coef in self.coefs_]:
            raise ValueError(f"the layers would now have sizes {units}, so training cannot go on")
        library = library_of(X) or NUMPY
        layers = self._start(units, policy) if is_fresh else self._layers()
        layers = {k: [self._beside(library, X, a) for a in each] for k, each in layers.items()}
        self.optimizer_.policy = own_copy(policy)
        with (
            np.errstate(all="ignore"),
            library.on(library.device(X)),
            kept_on_error(self.optimizer_),
        ):
            loop = self._loop(library, layers, (X, y, targets, weights), is_fresh, is_partial)
            return loop, self._run(loop)

    def _start(self, units: list[int], policy: Policy) -> Tree:
        rng = check_random_state(self.random_state)
        layers = initial_layers(units, self.activation, rng)
        self._split_seed = rng.randint(2**31)
        self._shuffler = np.random.default_rng(rng.randint(2**31))
        self.optimizer_ = Optimizer(policy)
        self.n_layers_, self.n_outputs_, self.t_ = len(units), units[-1], 0
        self.loss_curve_: list[float] = []
        self.validation_scores_: Any = None
        self.best_validation_score_: float | None = None
        return layers

    @staticmethod
    def _beside(library: Library, X: Any, array: Array) -> Array:
        """In the library, device and dtype of `X`."""
        return library.astype(library.adopt(array, library.device(X)), dtype_name(X))

    def _loop(
        self, library: Library, layers: Tree, data: Any, is_fresh: bool, is_partial: bool
    ) -> Loop:
        X, y, targets, weights = data
        score = None
        if self.early_stopping:
            X, targets, weights, held_out = self._hold_out(X, y, targets, weights)
            self.validation_scores_ = self.validation_scores_ or []
            score = lambda layers: self._score(layers, *held_out)  # noqa: E731
        monitor = EpochMonitor(self, X.shape[0], score)
        monitor.to_beat = None if is_fresh else layers

        unit, alpha = self._unit_of_weight(weights, X.shape[0], is_partial), float(self.alpha)
        weights = None if weights is None else self._beside(library, X, weights[:, None])
        targets = self._beside(library, X, targets)
        if self.optimizer_.policy.searches:
            return self._full_batch_loop(library, layers, (X, targets, weights), unit, monitor)
        new_epoch = functools.partial(
            minibatches, X, targets, weights, epochs=1,
            batch_size=200 if self.batch_size == "auto" else int(self.batch_size),
            shuffle=self.shuffle, rng=self._shuffler,
        )  # fmt: skip
        accumulate = int(unwrapped(self.optimizer_.policy)[0].accumulate)
        feed = EpochFeed(new_epoch, 1 if is_partial else int(self.max_iter), accumulate)

        fused_decay = fuse_penalty(self.optimizer_.policy, layers["coefs"]) if alpha else None

        # Our own function neither keeps nor changes the weights, so it needs no copy of them.
        def loss_and_grads(layers: Tree, batch: Any) -> tuple[float, Tree]:
            X, targets, weights, share = batch
            network, total = self._network(library, layers), unit * targets.shape[0]
            decay = share * alpha / total
            if fused_decay is not None:
                fused_decay[...], decay = decay, 0.0
            return network.loss_and_grads(X, targets, weights, total, share * alpha, decay)

        objective = Objective(loss_and_grads, Team())
        solver = GradientSolver(self.optimizer_, objective, None)
        loop = resumed_loop(solver, feed, Audience([monitor]), copy_of(layers))
        loop.evaluates_last_step = False
        return loop

    def _full_batch_loop(
        self, library: Library, layers: Tree, data: Any, unit: float, monitor: EpochMonitor
    ) -> Loop:
        """An iteration counts as an epoch, and `tol` is for the gradient, as in scikit-learn."""
        X, targets, weights = data
        alpha, total = float(self.alpha), unit * targets.shape[0]

        def loss_and_grads(layers: Tree, _: Any) -> tuple[float, Tree]:
            network = self._network(library, layers)
            return network.loss_and_grads(X, targets, weights, total, alpha, alpha / total)

        monitor.patience = monitor.patience if self.early_stopping else math.inf
        solver = solver_for(self.optimizer_, Objective(loss_and_grads, Team()), float(self.tol))
        loop = resumed_loop(solver, Feed(), Audience([monitor]), copy_of(layers))
        loop.last_step, loop.stops_when_converged = self.optimizer_.t + int(self.max_iter), True
        return loop

    def _unit_of_weight(self, weights: Any, samples: int, is_partial: bool) -> float:
        """The mean over all samples. That of each batch would even out their weights."""
        mean = 1.0 if weights is None else float(weights.mean())
        if is_partial and self.t_ and (before := self._mean_weight):
            mean = before + (mean - before) * samples / (self.t_ + samples)
        if not mean:
            raise ValueError("sample_weight or class_weight is zero for every training sample")
        self._mean_weight = mean
        return mean

    def _run(self, loop: Loop) -> Ending:
        """A fit that diverges leaves the weights as they were, and a fresh optimizer."""
        with Signals(takes_sigterm=False) as signals:
            ending = loop.until_the_end(signals)
        has_stepped = (
            loop.progress.accepted >= 0 or ending.status is not Status.DONE or ending.has_converged
        )
        if ending.status is Status.DIVERGED or not has_stepped:
            self.optimizer_.reset()  # its momentum and averages would ruin the next fit
            self.optimizer_.t = loop.history.origin
            cause = ending.event if has_stepped else "No gradient was finite"
            raise ValueError(f"The fit diverged in epoch {self.n_iter_ + 1}. {cause}. {ADVICE}")
        answer, is_best = loop.answer(), loop.audience.best() is not None
        self.coefs_, self.intercepts_ = answer["coefs"], answer["intercepts"]
        if not self.loss_curve_ and ending.has_converged:  # a solver may need no step
            self.loss_ = loop.point.loss
        self.best_loss_ = None if self.early_stopping else min(self.loss_curve_, default=None)
        # More training goes on from the best weights, but from the iterate behind an average.
        loop.progress.memories.clear()
        leave(loop, ending, loop.point.x if is_best else answer)
        if signals.received or ending.status is Status.INTERRUPTED:
            raise KeyboardInterrupt
        return ending

    def _hold_out(self, X: Any, y: Any, targets: Array, weights: Any) -> tuple[Any, Any, Any, Any]:
        is_binary = self.out_activation_ == "logistic" and self.n_outputs_ == 1
        kept, out = train_test_split(
            np.arange(len(targets)),
            test_size=self.validation_fraction,
            random_state=self._split_seed,
            stratify=targets if is_binary else None,
        )
        if len(out) < 2:
            raise ValueError("The validation set is too small; raise validation_fraction.")
        take_X, take_y, take_weights = map(row_taker, (X, y, weights))
        held_out = take_X(out), take_y(out), take_weights(out)
        return take_X(kept), targets[kept], take_weights(kept), held_out

    def _score(self, layers: Tree, X: Any, y: Any, weights: Any) -> float:
        """Of data that is validated already."""
        raise NotImplementedError
