"""Showing the code that a step runs."""

import collections
import textwrap
from typing import Any, Literal

from ._arrays.dtypes import PARAMETER_DTYPES, part_dtype, precision
from ._backends.backend import Launch
from ._policy.policy import Policy, check_policy_argument
from ._policy.ranges import Choice
from ._policy.settings import Settings, settings_of
from ._state.accumulation import Share
from ._state.cohorts import Cohort, Key, typed_values
from ._step.checks import G, X
from ._step.options import Recipe
from ._step.recipe import new_program, step_leaf
from ._tracing.passes import Pass, Place, Stream
from ._tracing.program import Program
lazy from ._backends.cpu import source as llvm_source
lazy from ._backends.cuda import source as cuda_source


class _DryBlock(dict[Pass, Launch]):
    """Notes the passes that a program launches, and answers as if every sum were 1."""

    def __init__(self, cohort: Cohort) -> None:
        self.launchers, self.cohorts = self, [cohort]

    def __getattr__(self, _: str) -> Launch:
        """Work on vectors and real arrays has no kernel, so it is left undone."""
        return lambda *_: collections.defaultdict(float)  # type: ignore[return-value]

    def __missing__(self, step: Pass) -> Launch:
        self[step] = lambda *_: (1.0,) * len(step.sums)
        return self[step]


def explain(
    policy: Policy, dtype: Any = "float32", target: Literal["passes", "llvm", "cuda"] = "llvm"
) -> str:
    """Return the generated source of an ordinary step, one after the first.

    The target "passes" lists each pass, and the Python that runs between them. The others give one
    LLVM module or CUDA translation unit, headed by that Python as comments. No GPU is needed.

    >>> "llvm.sqrt" in ao.explain(ao.Adadelta())
    True
    """
    check_policy_argument(policy, "explain")
    dtype = Choice(PARAMETER_DTYPES).read("dtype", getattr(dtype, "__name__", str(dtype)))
    target = Choice(("passes", "llvm", "cuda")).read("target", target)
    settings, heading, named = settings_of(policy), list[str](), dict[str, Pass]()
    for i, group in enumerate(settings.groups):
        if not group.static.frozen:
            program, passes = _second_step(settings, i, dtype)
            prefix = f"group{i}_" if i else ""
            heading += [f"# groups[{group.pattern!r}]"] if i else []
            heading.append(program.source().replace("[pass_", f"[{prefix}pass_"))
            named |= {prefix + program.name_of(step): step for step in passes}
    if target == "passes":
        listings = (
            f"{name}:\n{textwrap.indent(str(step), '    ')}" for name, step in named.items()
        )
        return "\n\n".join([*heading, *listings])
    renderer = llvm_source if target == "llvm" else cuda_source
    return str(renderer.module(named, heading="\n".join(heading)))


def _second_step(settings: Settings, number: int, dtype: str) -> tuple[Program, list[Pass]]:
    group = settings.groups[number]
    group.check_state_dtype("the parameter", dtype)
    names = X, G, *map(str, group.arrays)
    columns = tuple(Stream(Place.CALLER, name, part_dtype(dtype)) for name in names)
    program = new_program(
        Recipe(step_leaf, group.static, dtype, precision(dtype), False, columns), False
    )
    key = group.tuner or 0
    values: dict[Key, object] = {key: (*typed_values(None, group.rule), 0)}
    share = Share(True, 1.0, settings.accumulate, True) if settings.accumulate > 1 else None
    for t in range(2):
        block = _DryBlock(Cohort(0, 0, 0, key, True, number))
        inputs = settings.at(t, None), values, share, t, False
        values |= program.alone(block, None, inputs)[1][0] or {}
    return program, list(block)
