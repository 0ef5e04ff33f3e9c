"""Each way to use Adam, on odd shapes: its time over that of the dense float32 step, and then its
fastest peer's time over its own. "Bytes" is its memory traffic over the dense step's. The peers
are NumPy by hand, torch and jitted optax, each given the same dtypes and layouts where it can take
them."""

import io
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optax
import torch

import arrayopt as ao

from . import by_hand, peers
from .by_hand import Arrays
from .timing import Shapes, Step, print_header, print_row, race, random_arrays

ODD_MODELS: dict[str, Shapes] = {
    "30 in 3": [(3, 4), (5, 3), (3,)],
    "30k in 3": [(131, 77), (211, 93), (293,)],
    "30k in 3,000": [(5, 2)] * 3000,
    "30M in 3": [(3571, 4513), (2903, 4783), (1009,)],
    "30M in 3,000": [(103, 97)] * 3000,
}
Contest = tuple[Step, list[Step]]
"""Ours, and its peers."""


def same(array: Any) -> Any:
    return array


def every_other(array: Any) -> Any:
    return np.stack([array, array], -1)[..., 0]


def all_but_a_column(array: Any) -> Any:
    return np.concatenate([array, array[..., :1]], -1)[..., :-1]


def as_dtype(dtype: str) -> Callable[[Any], Any]:
    return lambda array: array.astype(dtype)


def fresh(xs: Arrays) -> Arrays:
    return [x.copy() for x in xs]


def in_torch(xs: Arrays, gs: Arrays) -> tuple[Any, Arrays]:
    """Its fused step takes only real, dense tensors that are laid out like their gradients."""
    tensors = [torch.from_numpy(x) for x in xs]
    for tensor, g in zip(tensors, gs, strict=True):
        tensor.grad_dtype = None
        tensor.grad = torch.from_numpy(g)
    fused = xs[0].dtype.kind == "f" and xs[0].strides == gs[0].strides
    return torch.optim.Adam(tensors, fused=fused, foreach=not fused), tensors


def adam_peers(make_xs: Callable[[], Arrays], gs: Arrays) -> list[Step]:
    xs = make_xs()
    steps = [by_hand.stepper(np, "Adam", make_xs(), gs)]
    if xs[0].dtype == gs[0].dtype:
        steps.append(in_torch(xs, gs)[0].step)
    if (
        len(xs) <= peers.MOST_ARRAYS_TO_COMPILE
        and xs[0].strides == gs[0].strides
        and gs[0].dtype == "f4"
    ):
        steps.append(peers.jax_jit("Adam", xs, gs))
    return steps


def laid_out(
    xs: Arrays, gs: Arrays, x_form: Any = same, g_form: Any = same, **options: Any
) -> Contest:
    def make_xs() -> Arrays:
        return list(map(x_form, fresh(xs)))

    gs = list(map(g_form, gs))
    return partial(ao.Optimizer(ao.Adam(**options)).step, make_xs(), gs), adam_peers(make_xs, gs)


def both(form: Any) -> Callable[[Arrays, Arrays], Contest]:
    return partial(laid_out, x_form=form, g_form=form)


def beside_dense(ours: Callable[[Arrays, Arrays], Step]) -> Callable[[Arrays, Arrays], Contest]:
    """For what costs the peers no more than their dense step does."""
    return lambda xs, gs: (ours(fresh(xs), gs), adam_peers(partial(fresh, xs), gs))


def in_turns(xs: Arrays, all_grads: list[Arrays]) -> Step:
    opt, turns = ao.Optimizer(ao.Adam()), itertools.cycle(all_grads)
    return lambda: opt.step(xs, next(turns))


def other_gradients(xs: Arrays, gs: Arrays) -> Step:
    return in_turns(xs, [gs, fresh(gs)])


def other_parameters(xs: Arrays, gs: Arrays) -> Step:
    opt, turns = ao.Optimizer(ao.Adam()), itertools.cycle([xs, fresh(xs)])
    return lambda: opt.step(next(turns), gs)


def some_none(xs: Arrays, gs: Arrays) -> Step:
    return in_turns(xs, [[None, *gs[1:]], [*gs[:-1], None]])


def staggered(xs: Arrays, gs: Arrays) -> Step:
    opt, rng = ao.Optimizer(ao.Adam()), np.random.default_rng(0)
    for _ in range(40):
        opt.step(xs, [g if rng.random() < 2 / 3 else None for g in gs])
    return partial(opt.step, xs, gs)


def nested(xs: Arrays, gs: Arrays) -> Step:
    trees = ({"layers": [{"weight": array} for array in arrays]} for arrays in (xs, gs))
    return partial(ao.Optimizer(ao.Adam()).step, *trees)


def computing(xs: Arrays, gs: Arrays) -> Contest:
    others = [by_hand.stepper(np, "Adam", xs, gs)]
    if len(xs) <= peers.MOST_ARRAYS_TO_COMPILE:
        _, *start = peers.from_optax(adam := optax.adam(1e-3), xs)
        others.append(peers.jitted(lambda _, state, grads: adam.update(grads, state), *start, gs))
    return partial(ao.Optimizer(ao.Adam()).compute_step, xs, gs), others


def alternating(xs: Arrays, gs: Arrays) -> Step:
    opt = ao.Optimizer(ao.Adam())
    turns = itertools.cycle([opt.step, opt.compute_step])
    return lambda: next(turns)(xs, gs)


def starting(xs: Arrays, gs: Arrays) -> Contest:
    own, (_, tensors) = fresh(xs), in_torch(fresh(xs), gs)
    return lambda: ao.Optimizer(ao.Adam()).step(own, gs), [
        lambda: by_hand.stepper(np, "Adam", xs, gs)(),
        lambda: torch.optim.Adam(tensors, fused=True).step(),
    ]


def updating(xs: Arrays, gs: Arrays) -> Contest:
    policy = ao.Adam()
    held = [xs, ao.init(policy, xs)]

    def run() -> None:
        held[:] = ao.update(policy, held[0], gs, held[1])

    others = [by_hand.stepper(np, "Adam", xs, gs)]
    if len(xs) <= peers.MOST_ARRAYS_TO_COMPILE:
        others.append(peers.jitted(*peers.from_optax(optax.adam(1e-3), xs), gs, donate=False))
    return run, others


def minimizing(xs: Arrays, gs: Arrays, **options: Any) -> Step:
    steps = 100 if sum(x.size for x in xs) > 10**6 else 5000
    run: Any = partial(
        ao.minimize, lambda _: (0.0, gs), xs, ao.Adam(), jac=True, maxiter=steps, **options
    )
    run.steps = steps
    return run


def padam(xs: Arrays, gs: Arrays) -> Contest:
    rule = "Padam(partial=0.3)"
    others = [by_hand.stepper(np, rule, xs, gs)]
    if len(xs) <= peers.MOST_ARRAYS_TO_COMPILE:
        others += peers.frameworks(rule, xs, gs).values()
    return partial(ao.Optimizer(ao.Padam(partial=0.3)).step, fresh(xs), gs), others


def checkpoints(xs: Arrays, gs: Arrays, loads: bool) -> Contest:
    ours, (theirs, tensors) = ao.Optimizer(ao.Adam()), in_torch(fresh(xs), gs)
    ours.step(xs := fresh(xs), gs), theirs.step()

    def save(file: Any) -> None:
        ao.save(file, ours, xs)

    def save_by_torch(file: Any) -> None:
        torch.save([theirs.state_dict(), tensors], file)

    save(own := io.BytesIO()), save_by_torch(other := io.BytesIO())
    if not loads:
        return lambda: (own.seek(0), save(own)), [lambda: (other.seek(0), save_by_torch(other))]
    return partial(ao.load, own), [lambda: (other.seek(0), torch.load(other))]


class Way(NamedTuple):
    contest: Callable[[Arrays, Arrays], Contest]
    moved: int | None = 32
    """Bytes an element. The dense step reads g twice, and reads and writes x, m and v. Memory that
    is only written, or only partly used, still passes through the cache whole."""


WAYS = {
    "step": Way(laid_out),
    "other gradient arrays each time": Way(beside_dense(other_gradients)),
    "other parameter arrays each time": Way(beside_dense(other_parameters)),
    "other None gradients each time": Way(beside_dense(some_none)),
    "dense, after 40 steps of random None": Way(beside_dense(staggered)),
    "nested dicts": Way(beside_dense(nested)),
    "groups": Way(partial(laid_out, groups={"*0": {"lr": 1e-4}})),
    "project, a maximum": Way(partial(laid_out, project=lambda x: np.maximum(x, 0)), None),
    "compute_step": Way(computing),
    "step and compute_step in turn": Way(beside_dense(alternating)),
    "update": Way(updating, 44),
    "minimize, a step": Way(beside_dense(minimizing)),
    "minimize with gtol, a step": Way(beside_dense(partial(minimizing, gtol=1e-9))),
    "float64": Way(both(as_dtype("f8")), 64),
    "float16": Way(both(as_dtype("f2")), 32),
    "complex64": Way(both(as_dtype("c8")), 64),
    "float64 gradients": Way(partial(laid_out, g_form=as_dtype("f8")), 40),
    "Fortran order": Way(both(np.asfortranarray)),
    "Fortran gradients, C parameters": Way(partial(laid_out, g_form=np.asfortranarray)),
    "views of every other element": Way(partial(laid_out, x_form=every_other), 40),
    "views that lack a column": Way(partial(laid_out, x_form=all_but_a_column)),
    "Padam(partial=0.3)": Way(padam, 40),
    "a new optimizer and its first step": Way(starting, None),
    "save, to memory": Way(partial(checkpoints, loads=False), None),
    "load, from memory": Way(partial(checkpoints, loads=True), None),
}


def measure(way: Way, xs: Arrays, gs: Arrays, dense: Step) -> tuple[float, float, float]:
    """Microseconds for the dense step, for ours and for the fastest peer."""
    with np.errstate(all="ignore"):  # Adam by hand does not survive float16
        ours, others = way.contest(xs, gs)
        times = race({"dense": dense, "ours": ours, **dict(enumerate(others))}, rounds=5)
    return times.pop("dense"), times.pop("ours") / getattr(ours, "steps", 1), min(times.values())


def main() -> None:
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in WAYS}
    for shapes in ODD_MODELS.values():
        xs, gs = random_arrays(shapes, 0), random_arrays(shapes, 1)
        dense = partial(ao.Optimizer(ao.Adam()).step, fresh(xs), gs)
        for name, way in WAYS.items():
            results[name].append(measure(way, xs, gs, dense))

    print_header("over the dense step", "bytes", *ODD_MODELS)
    print_row("the dense step, in µs", None, *(dense for dense, _, _ in results["step"]))
    for name, row in list(results.items())[1:]:
        moved = WAYS[name].moved
        print_row(name, moved and moved / 32, *(ours / dense for dense, ours, _ in row))
    print()
    print_header("fastest peer over arrayopt", *ODD_MODELS)
    for name, row in results.items():
        print_row(name, *(peer / ours for _, ours, peer in row))
