"""Showing the code that a step runs."""

import collections
import importlib
from typing import Any, Literal

from ._arrays.dtypes import PARAMETER_DTYPES, part_dtype, precision
from ._policy.policy import Policy, check_policy_argument
from ._policy.ranges import Choice
from ._policy.settings import Group, settings_of
from ._state.scalars import scalars_of
from ._step.recipe import Recipe, new_program
from ._tracing.passes import Launch, Pass
from ._tracing.program import Program, Refused, Unexplored


class _PassCollector(dict[Pass, Launch]):
    """Notes the passes that a program asks for, and answers as if every sum were 1."""

    def __getattr__(self, _: str) -> Any:
        """Work on vectors and real arrays has no kernel, so it is left undone."""
        return lambda *_: collections.defaultdict(float)

    def __missing__(self, wanted: Pass) -> Launch:
        self[wanted] = lambda *_: (1.0,) * len(wanted.sums)
        return self[wanted]


def explain(
    policy: Policy, dtype: Any = "float32", target: Literal["llvm", "cuda"] = "llvm"
) -> str:
    """Return the generated source of an ordinary step, one after the first.

    It is one LLVM module or CUDA translation unit, with a kernel for each pass. The Python that
    runs between them heads it, as comments. No GPU is needed.

    >>> "llvm.sqrt" in ao.explain(ao.Adadelta())
    True
    """
    check_policy_argument(policy)
    dtype = Choice(PARAMETER_DTYPES).read("dtype", getattr(dtype, "__name__", str(dtype)))
    target = Choice(("llvm", "cuda")).read("target", target)
    settings, heading = settings_of(policy), []
    named: dict[str, Pass] = {}
    for i, group in enumerate(settings.groups):
        if not group.frozen:
            numbers = [settings.at(t, None)[i] for t in (0, 1)]
            program, passes = _second_step(group, dtype, numbers, settings.accumulate - 1)
            prefix = f"group{i}_" if i else ""
            heading += [f"# groups[{group.pattern!r}]"] if i else []
            heading.append(program.source().replace("[pass_", f"[{prefix}pass_"))
            named |= {prefix + program.name_in_source(step): step for step in passes}
    source = importlib.import_module(
        f"._backends.{target.replace('llvm', 'cpu')}.source", __package__
    )
    return str(source.module(named, heading="\n".join(heading)))


def _second_step(
    group: Group, dtype: str, numbers: list[list[float]], held: int
) -> tuple[Program, _PassCollector]:
    columns = tuple((name, part_dtype(dtype)) for name in ("x", "g", *group.arrays))
    program = new_program(Recipe(group.form, columns, precision(dtype)))
    scalars = scalars_of({}, "", group.rule)
    for t, values in enumerate(numbers, 1):
        while True:
            passes = _PassCollector()
            try:
                scalars = program.alone(passes, values, t, scalars, held, t)[2][0]
                break
            except Unexplored as branch:
                branch.explore()
            except Refused as refusal:
                raise ValueError(refusal.args[0]) from None
    return program, passes
