"""The rules as users paste them into their own code, for lists of arrays of any library."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

Arrays = list[Any]


def adadelta(xp: Any, x: Any, g: Any, state: Any) -> Any:
    v = 0.9 * state[0] + 0.1 * g * g
    delta = g * xp.sqrt((state[1] + 1e-6) / (v + 1e-6))
    return x - delta, (v, 0.9 * state[1] + 0.1 * delta * delta)


def adam(xp: Any, x: Any, g: Any, state: Any) -> Any:
    m, v = 0.9 * state[0] + 0.1 * g, 0.999 * state[1] + 0.001 * g * g
    return x - 1e-3 * m / (xp.sqrt(v) + 1e-8), (m, v)


def padam(xp: Any, x: Any, g: Any, state: Any, partial: float | None = None) -> Any:
    m, v = 0.9 * state[0] + 0.1 * g, 0.999 * state[1] + 0.001 * g * g
    v_max = xp.maximum(state[2], v)
    size = (v_max + 1e-8) ** partial if partial else xp.sqrt(xp.sqrt(v_max + 1e-8))
    return x - 1e-3 * m / size, (m, v, v_max)


def each_array(rule: Callable[..., Any]) -> Callable[..., Any]:
    def step(xp: Any, xs: Arrays, gs: Arrays, states: Arrays) -> tuple[Arrays, Arrays]:
        results = [rule(xp, *leaf) for leaf in zip(xs, gs, states, strict=True)]
        return [x for x, _ in results], [state for _, state in results]

    return step


def rumale_yellowfin(xp: Any, xs: Arrays, gs: Arrays, states: Arrays) -> tuple[Arrays, Arrays]:
    """The array work alone. Leaving out the tuner favours the peers."""
    ms = [0.999 * state[0] + 0.001 * g for g, state in zip(gs, states, strict=True)]
    rate = 1e-3 / (1 + sum((g * g).sum() for g in gs) + sum((m * m).sum() for m in ms))
    steps = [0.9 * state[1] - rate * g for g, state in zip(gs, states, strict=True)]
    return [x + s for x, s in zip(xs, steps, strict=True)], list(zip(ms, steps, strict=True))


class Formula(NamedTuple):
    step: Callable[..., Any]
    fields: int
    """The state arrays that are read and written."""


FORMULAS = {
    "Adadelta": Formula(each_array(adadelta), 2),
    "Padam": Formula(each_array(padam), 3),
    "YellowFin": Formula(rumale_yellowfin, 2),
    "Adam": Formula(each_array(adam), 2),
    "Padam(partial=0.3)": Formula(each_array(functools.partial(padam, partial=0.3)), 3),
}


def stepper(xp: Any, rule: str, xs: Arrays, gs: Arrays) -> Callable[[], None]:
    step, fields = FORMULAS[rule]
    held = [xs, [tuple(xp.zeros_like(x) for _ in range(fields)) for x in xs]]

    def run() -> None:
        held[:] = step(xp, held[0], gs, held[1])

    return run
