"""Any policy as a `torch.optim.Optimizer`. This is the only module that imports torch."""

import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import optree
import torch

from . import _optimizer
from ._policy.fields import own_copy
from ._policy.param_groups import ParamGroups
from ._policy.policy import Policy, check_policy_argument
from ._state.migration import RUN_KEY

__all__ = ["Optimizer"]

_OF_TORCH = "param", "initial_lr", "max_", "min_lr", "base_momentum"
"""The keys of a group that torch itself, or a scheduler, sets."""


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Steps a module's parameters by their `.grad`, with any policy.

    `params` are tensors, pairs of a name and a tensor, or dicts with "params" and other values for
    the policy's fields. A parameter's path is its name, or else its position. `inner` is the
    `arrayopt.Optimizer` that holds the state.
    """

    def __init__(self, params: Iterable[Any], policy: Policy) -> None:
        check_policy_argument(policy)
        self.inner, self._groups = _optimizer.Optimizer(policy), ParamGroups(own_copy(policy))
        self._tensors: dict[str, torch.Tensor] = {}
        self._floats: dict[str, torch.Tensor] = {}
        """Those that could ever have a gradient."""
        super().__init__(params, self._groups.defaults())
        self._groups.apply(self.param_groups, self.inner)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, which start with fresh state."""
        for key in sorted(param_group.keys() - self._groups.keys):
            # A group may have a name of the user's own, but a number is meant for the rule.
            if isinstance(param_group[key], numbers.Real | tuple) and not key.startswith(_OF_TORCH):
                raise ValueError(f"{self.inner.policy!r} has no field {key!r}, which a group sets")
        if (
            "lr" in param_group
            and callable(getattr(self.inner.policy, "lr", None))
            and not self.param_groups
        ):
            raise ValueError("a group cannot set lr, since the policy has a schedule for it")
        super().add_param_group(param_group)
        group, first = self.param_groups[-1], len(self._tensors)
        paths = group.get("param_names") or [str(first + i) for i in range(len(group["params"]))]
        if len({*self._tensors, *paths}) < first + len(paths):
            del self.param_groups[-1]
            raise ValueError("two parameters have one name; give each module's a prefix")
        self._tensors |= zip(paths, group["params"], strict=True)
        self._floats = {
            k: x for k, x in self._tensors.items() if x.is_floating_point() or x.is_complex()
        }
        self._groups.paths.append(frozenset(paths))
        for path in paths:
            self.inner.add(path)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. `closure` computes the loss and its gradients, and returns the loss."""
        listed = [x for group in self.param_groups for x in group["params"]]
        if len(listed) != len(self._tensors) or any(
            map(operator.is_not, listed, self._tensors.values())
        ):
            raise ValueError(
                "the tensors in param_groups have been edited; use add_param_group for new ones, "
                "and assign to a tensor's .data to replace it"
            )
        self._groups.apply(self.param_groups, self.inner)
        if self.inner.policy.searches:
            return self._search(closure)
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        self.inner.step(self._floats, {path: x.grad for path, x in self._floats.items()})
        return loss

    def _search(self, closure: Callable[[], Any] | None) -> torch.Tensor:
        """Return the loss where the iteration ends. The module holds each trial point in turn."""
        if closure is None:
            raise TypeError(f"{self.inner.policy!r} needs a closure, for its trial points")
        tensors = {path: x for path, x in self._tensors.items() if x.requires_grad}
        if (
            self.inner.t and tensors.keys() != self.inner.state.keys()
        ):  # a layer was frozen or freed
            self.inner.reset()
        point = {path: x.detach().clone() for path, x in tensors.items()}

        def load(values: dict[str, torch.Tensor]) -> None:
            for path, x in tensors.items():
                x.detach().copy_(values[path])

        def loss_and_grads(trial: dict[str, torch.Tensor]) -> tuple[Any, dict[str, Any]]:
            load(trial)
            self.zero_grad()
            with torch.enable_grad():
                return closure(), {path: x.grad for path, x in tensors.items()}

        try:
            self.inner.step(point, loss_and_grads)
        finally:
            load(point)
        return torch.tensor(self.inner._state.solver.at.loss, dtype=torch.float64)

    def state_dict(self) -> dict[str, Any]:
        """Return torch's entries, with copies of the state; and the rest of the run, as "run"."""
        saved = _mapped(_as_tensor, self.inner.state_dict())
        by_position = {i: saved[path] for i, path in enumerate(self._tensors) if path in saved}
        own = {"state": by_position, "run": saved[RUN_KEY], "paths": list(self._tensors)}
        theirs = super().state_dict()
        groups = [
            {k: v for k, v in each.items() if _is_plain(v)}
            for each in _mapped(_as_number, theirs["param_groups"])
        ]
        return {**theirs, **own, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, parameters are matched by their position, whatever their names."""
        if "run" not in state_dict:
            raise ValueError("this is not a state_dict of arrayopt.torch.Optimizer")
        if [len(own["params"]) for own in state_dict["param_groups"]] != list(
            map(len, self._groups.paths)
        ):
            raise ValueError("the state_dict has other param_groups, or other numbers of tensors")
        paths = list(self._tensors)
        renamed, run = dict(zip(state_dict["paths"], paths, strict=True)), dict(state_dict["run"])
        run["leaves"] = {renamed[path]: leaf for path, leaf in run["leaves"].items()}
        arrays = {paths[i]: own for i, own in state_dict["state"].items()} | {RUN_KEY: run}
        self.inner.load_state_dict(_mapped(_as_array, arrays))
        pairs = zip(self.param_groups, state_dict["param_groups"], strict=True)
        super().load_state_dict(
            {"state": {}, "param_groups": [now | saved for now, saved in pairs]}
        )

    def __getstate__(self) -> dict[str, Any]:
        own = {
            "inner": self.inner,
            "_groups": self._groups,
            "_tensors": self._tensors,
            "_floats": self._floats,
        }
        return {**super().__getstate__(), **own}


def _is_plain(value: Any) -> bool:
    """Whether `torch.load` opens it. Anything else, such as a projection, comes from the script."""
    return all(
        type(each) in (bool, int, float, str, torch.Tensor) for each in optree.tree_leaves(value)
    )


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    return optree.tree_map(function, tree)


def _as_tensor(value: Any) -> Any:
    """`torch.load` takes neither NumPy's arrays nor its numbers."""
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else _as_number(value)


def _as_number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _as_array(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value
