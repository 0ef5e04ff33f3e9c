"""What an update function takes, and what its trace shows that it does."""

import contextlib
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._arrays.fields import StateField, field_of
from .._arrays.types import Traced, cached
from .._tracing.graph import Call, Pool, Sum
from .._tracing.passes import Place, Stream
from .._tracing.trace import Layout, Trace, record
from .fields import Checked, fields_of
from .outside import watcher_of
from .ranges import Bounds, Interval, Range, Tuple

OPTION_FIELDS = ("accumulated", "average", "remainder")
"""The state that options keep beside the rule's."""
MOST_PATHS = 200
"""A loop on a scalar has no end of paths, so the survey of a rule stops here."""


class RuleSignature(NamedTuple):
    name: str
    hyperparameters: tuple[str, ...]
    state_type: Callable[..., Any]
    fields: dict[str, StateField]
    scalar_defaults: dict[str, object]
    """The fields of the state that have a default are plain Python values."""


@cached
def signature_of(rule: Callable[..., object]) -> RuleSignature:
    rule = inspect.unwrap(rule)
    name, parameters = rule.__name__, list(inspect.signature(rule).parameters.values())
    keywords = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
    if len(parameters) - len(keywords) != 4:
        raise TypeError(f"the rule {name} must take (x, g, state, t), and the rest by keyword")
    state_type: Any = typing.get_type_hints(rule).get(parameters[2].name)
    if not hasattr(state_type, "_fields"):
        raise TypeError(f"the state of the rule {name} must be annotated with a NamedTuple class")
    for taken in set(state_type._fields) & set(OPTION_FIELDS):
        raise TypeError(f"the state of {name} cannot have a field {taken!r}; an option uses it")
    hints, defaults = (
        typing.get_type_hints(state_type, include_extras=True),
        state_type._field_defaults,
    )
    fields = {key: field_of(hints.get(key)) for key in state_type._fields if key not in defaults}
    return RuleSignature(name, keywords, state_type, fields, defaults)


class Setting(NamedTuple):
    """One value of a policy: a field, or an entry of a field that holds a tuple."""

    name: str
    entry: int | None = None
    is_wrappers: bool = False

    def value_in(self, policy: Checked) -> Any:
        value = getattr(policy, self.name)
        return value if self.entry is None or value is None else value[self.entry]

    def __str__(self) -> str:
        return self.name if self.entry is None else f"{self.name}[{self.entry}]"


@cached
def settings_in(kind: type[Checked], names: tuple[str, ...]) -> list[tuple[Setting, Range]]:
    fields, settings = fields_of(kind), list[tuple[Setting, Range]]()
    for name in names:
        if name not in fields:
            raise TypeError(f"{kind.__name__} needs a field {name!r}, and @dataclass(kw_only=True)")
        if isinstance(allowed := fields[name].range, Tuple | Bounds):
            settings += [(Setting(name, i), each) for i, each in enumerate(allowed.intervals)]
        else:
            settings.append((Setting(name), allowed))
    return settings


def is_switch(allowed: Range, value: object) -> bool:
    """A switch is compiled into the step. Any other setting may change freely."""
    return value is None or isinstance(value, str) or not isinstance(allowed, Interval)


def by_field(values: Mapping[Setting, object]) -> dict[str, Traced]:
    """Put the entries of tuples together again."""
    fields: dict[str, Traced] = {}
    for (name, entry, _), value in sorted(values.items(), key=lambda item: item[0].entry or 0):
        fields[name] = value if entry is None else (*fields.get(name, ()), value)
    return fields


class Reach(NamedTuple):
    """How far beyond one element a rule looks, on any of its branches."""

    spans_model: bool
    """It has a total. Its count and its Python values are then kept once, for all leaves."""
    needs_whole_arrays: bool
    array_function: str | None


def reach_of(rule: Callable[..., object], policy: Checked) -> Reach:
    switches = [
        (setting, value)
        for setting, allowed in settings_in(policy.__class__, signature_of(rule).hyperparameters)
        if type(value := setting.value_in(policy)) is not float and is_switch(allowed, value)
    ]
    watcher = watcher_of(rule)
    return _survey(rule, policy.__class__, tuple(switches), watcher.revision() if watcher else 0)


@cached
def _survey(
    rule: Callable[..., object],
    kind: type[Checked],
    switches: tuple[tuple[Setting, object], ...],
    revision: int,
) -> Reach:
    signature, ops = signature_of(rule), list[object]()

    def run(trace: Trace) -> None:
        state = {name: trace.load_state(name, field) for name, field in signature.fields.items()}
        state |= {name: trace.input(f"state.{name}") for name in signature.scalar_defaults}
        values = {
            key: trace.input(f"policy.{key}")
            for key, _ in settings_in(kind, signature.hyperparameters)
        }
        arguments = (
            trace.load("x"),
            trace.load("g"),
            signature.state_type(**state),
            trace.input("t"),
        )
        with contextlib.suppress(Exception):  # a run that takes this path will raise it
            rule(*arguments, **by_field(values | dict(switches)))

    columns = tuple(Stream(Place.CALLER, name, "float64") for name in "xg")
    paths: list[tuple[bool, ...]] = [()]
    for sides in paths:
        graph = record(run, Layout(columns, "float64", "float64"), sides)
        ops += (node.op for node in graph.nodes)
        if not graph.result and len(paths) < MOST_PATHS:
            paths += (*sides, True), (*sides, False)
    calls = (op for op in ops if isinstance(op, Call) and op.array_count is not None)
    function = next((call.function.__name__ for call in calls), None)
    kinds = set(map(type, ops))
    return Reach(Pool in kinds, Sum in kinds or function is not None, function)
