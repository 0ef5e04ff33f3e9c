"""The properties that every rule must have. arrayopt's own rules pass the same checks."""

import copy
import math
import os
import random
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from ._arrays.errors import NonFiniteError
from ._optimizer import Optimizer
from ._policy.fields import fields_of, own_copy
from ._policy.policy import OPTIONS, Policy, Wrapper, check_policy_argument, rule_decays, unwrapped
from ._policy.ranges import Choice, Integers, Interval, Range, Tuple
from ._policy.reach import reach_of
from ._policy.signature import signature_of
from ._step.step import init, update

__all__ = ["check_policy"]

Arrays = list[np.ndarray[Any, Any]]
_SHAPES = [(7, 5), (3, 11)]
_STEPS = 7
_TOLERANCE = {"float32": 1e-4, "float64": 1e-9}


def check_policy(policy: Policy | type[Policy], *, variations: int = 3, seed: int = 0) -> None:
    """Raise AssertionError, naming the property and the settings, unless a rule has them all.

    The properties are checked on small matrices, in float32 and float64, with the rule's fields
    as given and in `variations` random places within their ranges. The shared options stay at the
    defaults of the policy's class.

    >>> from arrayopt.testing import check_policy
    >>> check_policy(ao.Padam())
    """
    given = policy() if isinstance(policy, type) else policy
    check_policy_argument(given, "check_policy")
    source = random.Random(seed)
    cases = [(check, _without_options(given)) for check in (*_AT_ANY_SETTINGS, *_AS_GIVEN)]
    for _ in range(variations):
        varied = vary(_without_options(given), source)
        cases += [(check, varied) for check in _AT_ANY_SETTINGS]
    for check, case in cases:
        for dtype in _TOLERANCE:
            try:
                check(case, dtype)
            except (AssertionError, ArithmeticError) as error:
                raise AssertionError(
                    f"{case!r} in {dtype} fails: {check.__doc__} {error}"
                ) from error


def vary(policy: Policy, source: random.Random, also: tuple[str, ...] = ()) -> Policy:
    """A copy with its rule's fields, and those in `also`, somewhere in their ranges."""
    varied, fields = own_copy(policy), fields_of(policy.__class__)
    for name in (*_own_fields(policy), *also):
        if source.random() < 0.75:
            value = _sample(fields[name].range, getattr(policy, name), source)
            try:
                setattr(varied, name, value)
            except ValueError:  # it does not fit with the other fields
                continue
    return varied  # type: ignore[no-any-return]


def _own_fields(policy: Policy) -> list[str]:
    """A rule that takes `lr_scale` is only told of it."""
    return [name for name in signature_of(type(policy).rule).hyperparameters if name != "lr_scale"]


def _sample(allowed: Range, current: Any, source: random.Random) -> Any:
    if isinstance(allowed, Choice):
        return source.choice(allowed.options)
    if isinstance(allowed, Integers):
        return allowed.low + source.randrange(5)
    if isinstance(allowed, Tuple):
        return tuple(
            _sample(*each, source) for each in zip(allowed.intervals, current, strict=True)
        )
    if not isinstance(allowed, Interval) or allowed.high - allowed.low == math.inf == -allowed.low:
        return current
    ends = zip((allowed.low, allowed.high), allowed.ends, strict=True)
    low = allowed.low if math.isfinite(allowed.low) else allowed.high - 1
    inside = low + min(1, allowed.high - low) * source.uniform(0.01, 0.99)
    closed = [end for end, bracket in ends if bracket in "[]" and math.isfinite(end)]
    return source.choice([inside, inside, *closed])


def _without_options(policy: Policy) -> Policy:
    own = _own_fields(policy)
    kept = {k: v for k, v in policy.get_params(deep=False).items() if k in own or k not in OPTIONS}
    if isinstance(policy, Wrapper):
        kept["policy"] = _without_options(policy.policy)
    return type(policy)(**own_copy(kept))


def _problem(dtype: str, shapes: Any = _SHAPES, steps: int = _STEPS) -> tuple[Arrays, list[Arrays]]:
    rng = np.random.default_rng(0)
    x, *grads = ([rng.standard_normal(s).astype(dtype) for s in shapes] for _ in range(steps + 1))
    return x, grads


def _run(policy: Policy, x: Any, grads: Any, **options: Any) -> tuple[Any, Optimizer]:
    opt, x = Optimizer(policy, **options), copy.deepcopy(x)
    for g in grads:
        opt.step(x, g)
    return x, opt


def _everything(x: Arrays, opt: Optimizer) -> Arrays:
    return [*x, *(array for leaf in opt.state.values() for array in leaf)]


def _assert_equal(actual: Any, expected: Any, tolerance: float = 0) -> None:
    for a, b in zip(actual, expected, strict=True):
        if not np.isfinite(b).all():
            raise AssertionError("A value is not finite.")
        if tolerance:
            assert_allclose(a, b, tolerance, tolerance * np.abs(b).max(), strict=True)
        else:
            assert_array_equal(a, b, strict=True)


def _with(policy: Policy, **changes: Any) -> Policy:
    prefix = "" if unwrapped(policy)[1] is None else "policy__"
    changed: Policy = own_copy(policy)
    return changed.set_params(**{prefix + name: value for name, value in changes.items()})


def bare_trajectory(policy: Policy, x: Any, grads: Any) -> Iterator[Any]:
    """The iterates from calling the update functions directly, with no options."""
    layers = [each for each in unwrapped(policy) if each]
    states = [each.init_state(x) for each in layers]
    for t, g in enumerate(grads, 1):
        for i, layer in enumerate(layers):
            names = signature_of(type(layer).rule).hyperparameters
            values = {name: getattr(layer, name) for name in names}
            values = {name: v(t - 1) if callable(v) else v for name, v in values.items()}
            g, states[i] = type(layer).rule(x, g, states[i], t, **values)
        yield (x := x + g)


def _equals_the_bare_function(policy: Policy, dtype: str) -> None:
    """A fused step equals a direct call of the update function, and keeps the dtype."""
    if not rule_decays(type(unwrapped(policy)[0])):
        policy = _with(policy, weight_decay=0)
    x, grads = _problem(dtype, _SHAPES[:1])
    *_, expected = bare_trajectory(policy, x[0], [g for [g] in grads])
    found = _run(policy, x[0], [g for [g] in grads])[0]
    _assert_equal([found], [expected], _TOLERANCE[dtype])


def _equals_the_portable_path(policy: Policy, dtype: str) -> None:
    """Fused and portable steps give the same parameters and state."""
    x, grads = _problem(dtype)
    fused, portable = _run(policy, x, grads), _run(policy, x, grads, backend="array-api")
    _assert_equal(_everything(*fused), _everything(*portable), _TOLERANCE[dtype])


def _leaves_its_arguments(policy: Policy, dtype: str) -> None:
    """`update` equals `step`, and neither changes what it should only read."""
    (x, grads), (_, untouched) = _problem(dtype), _problem(dtype)
    expected, state = _run(policy, x, grads)[0], init(policy, x)
    for g, before in zip(grads, untouched, strict=True):
        update(policy, x, g, state)
        x, state = update(policy, x, g, state)
        _assert_equal(g, before)
    _assert_equal(x, expected)


def _survives_zero_gradients(policy: Policy, dtype: str) -> None:
    """Zero gradients at the start move nothing but by noise, and later leave everything finite."""
    policy, (x, grads) = _with(policy, weight_decay=0), _problem(dtype)
    zeros = [[0 * leaf for leaf in x]] * 3
    inner = unwrapped(policy)[0]
    if not reach_of(type(inner).rule, inner).draws_noise:
        _assert_equal(_run(policy, x, zeros)[0], x)
    for start in (x, zeros[0]):
        result = _everything(*_run(policy, start, zeros + grads + zeros))
        _assert_equal(result, result)


def _rests_at_rate_zero(policy: Policy, dtype: str) -> None:
    """A run at rate 0 moves nothing."""
    x, grads = _problem(dtype)
    _assert_equal(_run(_with(policy, lr=0), x, grads)[0], x)


def _resumes_exactly(policy: Policy, dtype: str) -> None:
    """A run that is refused a NaN, and resumed from `state_dict`, equals the straight one."""
    x, grads = _problem(dtype)
    expected, opt = _everything(*_run(policy, x, grads)), Optimizer(policy)
    for g in grads:
        with np.testing.assert_raises(NonFiniteError):
            opt.step(x, [g[0], g[1] * np.nan])
        saved, opt = opt.state_dict(), Optimizer(policy)
        opt.load_state_dict(saved)
        opt.step(x, g)
    _assert_equal(_everything(x, opt), expected)


def _skips_a_missing_gradient(policy: Policy, dtype: str) -> None:
    """A leaf with no gradient stays, and has no effect on the others."""
    x, grads = _problem(dtype)
    alone = _run(policy, x[:1], [g[:1] for g in grads])[0]
    _assert_equal(_run(policy, x, [[g[0], None] for g in grads])[0], [*alone, x[1]])


def _ignores_the_thread_count(policy: Policy, dtype: str) -> None:
    """The number of threads changes no bit."""
    x, grads = _problem(dtype, [(4, 20_011), (3, 5)], steps=3)
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        expected = _everything(*_run(policy, x, grads))
    _assert_equal(_everything(*_run(policy, x, grads)), expected)


Check = Callable[[Policy, str], None]
_AT_ANY_SETTINGS: tuple[Check, ...] = (
    _equals_the_bare_function,
    _equals_the_portable_path,
    _survives_zero_gradients,
)
_AS_GIVEN: tuple[Check, ...] = (
    _leaves_its_arguments,
    _rests_at_rate_zero,
    _resumes_exactly,
    _skips_a_missing_gradient,
    _ignores_the_thread_count,
)
