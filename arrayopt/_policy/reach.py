"""How far beyond one element a rule looks, found by recording each of its branches."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from .._arrays.types import cached
from .._tracing.graph import Call, Op, Pool, Sum
from .._tracing.operations import OPERATIONS
from .._tracing.passes import Place, Stream
from .._tracing.trace import Layout, Trace, record
from .fields import Checked
from .noise import call_rule
from .outside import watcher_of
from .signature import Setting, by_field, is_switch, settings_in, signature_of

MOST_PATHS = 200
"""A loop on a scalar has no end of paths, so the survey stops here."""

Switches = tuple[tuple[Setting, object], ...]


class Reach(NamedTuple):
    spans_model: bool
    """It has a total. Its count and its Python values are then kept once, for all leaves."""
    needs_whole_arrays: bool
    array_function: str | None
    draws_noise: bool


def reach_of(rule: Callable[..., object], policy: Checked) -> Reach:
    kind, watcher = policy.__class__, watcher_of(rule)
    settings = settings_in(kind, signature_of(rule).hyperparameters)
    switches = tuple((key, v) for key, r in settings if is_switch(r, v := key.value_in(policy)))
    return _survey(rule, kind, switches, watcher.revision() if watcher else 0)


@cached
def _survey(rule: Callable[..., object], kind: type[Checked], switches: Switches, _: int) -> Reach:
    signature = signature_of(rule)
    settings = [key for key, _ in settings_in(kind, signature.hyperparameters)]

    def run(trace: Trace) -> None:
        state = {name: trace.load_state(name, field) for name, field in signature.fields.items()}
        state |= {name: trace.input(f"state.{name}") for name in signature.scalar_defaults}
        values = {key: trace.input(f"policy.{key}") for key in settings} | dict(switches)
        x, g, t = trace.load("x"), trace.load("g"), trace.input("t")
        with contextlib.suppress(Exception):  # a run that takes this path will raise it
            call_rule(rule, x, g, signature.state_type(**state), t, by_field(values))

    columns = tuple(Stream(Place.CALLER, name, "float64") for name in "xg")
    ops: list[Op] = []
    paths: list[tuple[bool, ...]] = [()]
    for sides in paths:
        graph = record(run, Layout(columns, "float64", "float64"), sides)
        ops += (node.op for node in graph.nodes)
        if not graph.result and len(paths) < MOST_PATHS:
            paths += (*sides, True), (*sides, False)
    calls = (op for op in ops if isinstance(op, Call) and op.places)
    function = next((call.function.__name__ for call in calls), None)
    kinds, draws_noise = set(map(type, ops)), any(op is OPERATIONS["uniform"] for op in ops)
    return Reach(Pool in kinds, Sum in kinds or function is not None, function, draws_noise)
