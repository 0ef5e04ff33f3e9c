"""What callbacks see of a run."""

from array import array
from collections import Counter
from typing import Any

from .._arrays.types import Tree
from .._ending import Status
from .feeds import Feed
from .history import History
from .objective import Point
from .points import copy_of, restored
from .progress import Progress
from .solver import Solver


class Run:
    """What a callback is given. Its arrays are copies, which the callback may keep or change."""

    def __init__(self, solver: Solver, feed: Feed, progress: Progress, history: History) -> None:
        self.optimizer = solver.optimizer
        self.step = history.origin + len(history.losses)
        """The steps that the optimizer has taken, those before a resume included."""
        self.total: int | None = None
        """What `step` will be at the end, if that is known."""
        self.has_batches = feed.has_batches
        self.per_epoch = feed.per_epoch or 1
        """The batches in an epoch. Without `minibatches`, each step counts as one."""
        self.losses: array[float] = history.losses
        """The loss before each step of this call."""
        self.status: Status | None = None
        self.message = ""
        self._solver, self._feed, self._progress = solver, feed, progress
        self._point, self._copies = solver.point, dict[str, Tree]()
        self._saved, self._labels = progress.memories.copy(), Counter[str]()
        progress.memories = {}

    @property
    def x(self) -> Tree:
        """The iterate."""
        return self._copy("x", self._point.x)

    @x.setter
    def x(self, _: Tree) -> None:
        raise AttributeError("a callback cannot change run.x; use the policy's project or bounds")

    @property
    def loss(self) -> Any:
        """The loss at `x`, on the coming batch."""
        return self._point.loss

    @property
    def grad(self) -> Tree:
        """The gradient at `x`, on the coming batch."""
        return self._copy("grad", self._point.grads)

    def _copy(self, name: str, tree: Tree) -> Tree:
        if name not in self._copies:
            self._point.detach()
            self._copies[name] = copy_of(tree)
        return self._copies[name]

    def answer(self) -> Tree:
        """Return the average of the iterates where the policy keeps one, and else the iterate."""
        self._point.detach()
        answer = self._solver.answer()
        return copy_of(answer) if answer is self._point.x else answer

    @property
    def step_loss(self) -> tuple[float, float]:
        """The mean loss of the batches of the last step, and their weight."""
        return self._progress.step_loss, self._progress.step_weight

    @property
    def first_step(self) -> int:
        """What `step` was at the first of these `minibatches`."""
        return self._progress.first_step

    @property
    def epoch(self) -> int:
        """The epochs completed."""
        return self._progress.boundary // self.per_epoch if self._feed.per_epoch else self.step

    def is_at_multiple(self, steps: int | None) -> bool:
        """Whether this step ends that many more or, for None, is the first to end an epoch."""
        progress, size = self._progress, self._feed.per_epoch
        if steps:
            return (self.step - progress.first_step) % steps == 0
        return not size or progress.boundary // size > progress.previous_boundary // size

    def over_ranks(self, value: float) -> float:
        """Combine each rank's value as its loss is. Every rank must call this."""
        team = self._solver.objective.team
        return float(team.loss(value, 1.0)[0]) if team.is_parallel else value

    def memory(self, label: str) -> dict[str, Any]:
        """Return a dict that is saved and resumed with the run. Call it once, from `start`.

        It may hold plain values and arrays. Its entry "x" is for a tree like the parameters.
        """
        self._labels[label] += 1
        key = f"{label} {self._labels[label]}"
        memory = self._progress.memories[key] = self._saved.pop(key, {})
        if memory.get("x") is not None:
            memory["x"] = restored(memory["x"], self._point.x)
        return memory


def show(run: Run, point: Point) -> None:
    """Have the next callback see this point, in copies of its own."""
    run._point = point
    run._copies.clear()
