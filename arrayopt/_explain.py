"""Showing the code that a step runs."""

import importlib
from typing import Any, Literal

from ._engine.passes import Launch, Pass
from ._engine.program import Refused, Unexplored
from ._leaves import PARAMETER_DTYPES
from ._policy import Policy, check_policy_argument, signature_of
from ._ranges import Choice
from ._recipe import Recipe, new_program


class _PassCollector(dict[Pass, Launch]):
    """Notes the passes that a program asks for, and answers as if every sum were 1."""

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
    settings = policy._settings
    program = new_program(Recipe(settings.form, dtype, dtype))
    shared = tuple(signature_of(policy.__class__).shared_defaults.values())
    for t in (1, 2):
        while True:
            passes = _PassCollector()
            try:
                shared = program.alone(passes, t, settings.at(t - 1, None), shared)[2][0]
                break
            except Unexplored as branch:
                branch.explore()
            except Refused as refusal:
                raise ValueError(refusal.args[0]) from None
    source = importlib.import_module(f"._engine.{target}.source", __package__)
    named = {program.name_in_source(step): step for step in passes}
    return str(source.module(named, dtype, heading=program.source()))
