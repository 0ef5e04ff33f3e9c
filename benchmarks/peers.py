"""The same step in JAX and torch. Each contender owns its parameters."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch

from .by_hand import FORMULAS, Arrays
from .timing import Step

FRAMEWORKS = ("jax.jit", "torch fused", "torch foreach", "torch.compile")
OPTAX = {"Adadelta": lambda: optax.adadelta(1.0), "Adam": lambda: optax.adam(1e-3)}
MOST_ARRAYS_TO_COMPILE = 20  # torch.compile takes minutes on more


def from_optax(transform: Any, xs: Arrays) -> tuple[Callable[..., Any], Arrays, Any]:
    def pure(params: Arrays, state: Any, grads: Arrays) -> tuple[Arrays, Any]:
        updates, state = transform.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = [jnp.array(x) for x in xs]
    return pure, params, jax.tree.map(jnp.array, transform.init(params))  # copies can be donated


def from_formula(rule: str, xs: Arrays) -> tuple[Callable[..., Any], Arrays, Any]:
    step, fields = FORMULAS[rule]
    params = [jnp.array(x) for x in xs]
    state = [tuple(jnp.zeros_like(x) for _ in range(fields)) for x in params]
    return lambda params, state, grads: step(jnp, params, grads, state), params, state


def jitted(
    pure: Callable[..., Any],
    params: Arrays,
    state: Any,
    gs: Arrays,
    donate: bool = True,
    wait: bool = True,
) -> Step:
    compiled = jax.jit(pure, donate_argnums=(0, 1) if donate else ())
    held, grads = [params, state], [jnp.array(g) for g in gs]

    def run() -> None:
        held[:] = compiled(*held, grads)
        if wait:
            held[0][-1].block_until_ready()

    return run


def jax_jit(rule: str, xs: Arrays, gs: Arrays, donate: bool = True, wait: bool = True) -> Step:
    """optax where it has the rule, and the formula otherwise."""
    parts = from_optax(OPTAX[rule](), xs) if rule in OPTAX else from_formula(rule, xs)
    return jitted(*parts, gs, donate, wait)


def tensors(xs: Arrays, gs: Arrays, device: str = "cpu") -> Arrays:
    params = [torch.tensor(x, device=device) for x in xs]
    for param, g in zip(params, gs, strict=True):
        param.grad = torch.tensor(g, device=device)
    return params


def torch_compiled(rule: str, params: Arrays) -> Step:
    step, fields = FORMULAS[rule]
    grads = [param.grad for param in params]
    states = [tuple(torch.zeros_like(x) for _ in range(fields)) for x in params]

    def in_place() -> None:
        new_params, new_states = step(torch, params, grads, states)
        old = itertools.chain(params, *states)
        for target, value in zip(old, itertools.chain(new_params, *new_states), strict=True):
            target.copy_(value)

    torch.compiler.reset()
    return torch.compile(in_place, dynamic=False)


def frameworks(rule: str, xs: Arrays, gs: Arrays, device: str = "cpu") -> dict[str, Step]:
    steps = {"jax.jit": jax_jit(rule, xs, gs, wait=device == "cpu")}
    if rule == "Adam":
        steps["torch fused"] = torch.optim.Adam(tensors(xs, gs, device), fused=True).step
    if hasattr(torch.optim, rule):
        optimizer = getattr(torch.optim, rule)(tensors(xs, gs, device), foreach=True)
        steps["torch foreach"] = optimizer.step
    if len(xs) <= MOST_ARRAYS_TO_COMPILE:
        steps["torch.compile"] = torch_compiled(rule, tensors(xs, gs, device))
    return steps


def memory_floor(rule: str, size: int) -> Step:
    """A threaded `a += b` over the bytes of one sweep: g read, x and the state read and written."""
    length = size * (3 + 2 * FORMULAS[rule].fields) // 3
    a, b = torch.ones(length), torch.ones(length)
    return lambda: a.add_(b)
