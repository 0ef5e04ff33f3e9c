"""Hypothesis strategies for the source of an update rule, and a policy around it."""

from dataclasses import dataclass, make_dataclass
from typing import NamedTuple

from array_api_compat import array_namespace
from hypothesis import strategies as st

import arrayopt as ao

# Names that the engine uses for things of its own, and which must mean nothing in a user's rule.
FIELD_NAMES = ["low", "high", "x", "g", "out", "held", "numbers", "wrapper_alpha", "totals", "beta"]
STATE_NAMES = ["x", "g", "out", "low", "slow", "trace", "node", "lr_scale", "spill0", "m"]

# Each form is bounded and has no pole, so that rounding errors stay small.
ELEMENT_FORMS = [
    "{e} + {e}", "{e} - {s} * {e}", "{e} * {e}", "{e} / (1 + {e} ** 2)", "xp.sign({e})",
    "xp.sqrt(1 + xp.abs({e}))", "(1 + xp.square({e})) ** 0.3", "xp.maximum({e}, {e})",
    "xp.clip({e}, -1.0, 0.5)", "xp.where(({e} > {e}) | ({e} < {s}), {e}, {e})",
    "{e} * {a}", "{e} / (1 + xp.abs({a}))", "{e} if {s} > 0.37 else {e}", "centred({e}, {s})",
    "{e} if t % 3 == 1 else {e}",
]  # fmt: skip
ARRAY_FORMS = ["ao.norm({e})", "ao.rms({e})", "ao.norm(gradient * {a})", "{a} * {s}", "{a} + {a}"]
SCALAR_FORMS = ["{s} + {s}", "{s} * {s}", "0.9 ** t", "pair({s}, {s}).node", "max({s}, 0.21)"]
TOTAL_FORMS = ["add_up({e})[0]", "sum(add_up({e}, {e}))"]


class Pair(NamedTuple):
    trace: float
    node: float


@ao.scalar_function
def pair(a, b):
    return Pair(a, a if a < b else b)


@ao.array_function
def centred(array, factor):
    return array - factor * array_namespace(array).sum(array) / 7


@dataclass
class RandomRule:
    source: str
    fields: list[str]
    has_totals: bool

    def __repr__(self):
        return self.source

    def policy_type(self, totals=ao.totals):
        scope = {"ao": ao, "NamedTuple": NamedTuple, "array_namespace": array_namespace}
        scope |= {"pair": pair, "centred": centred, "add_up": totals, "__name__": __name__}
        exec(self.source, scope)
        fields = [("lr", ao.Rate, 0.1), *zip(self.fields, [float] * 2, [-0.3, 0.6], strict=True)]
        methods = {"rule": staticmethod(scope["rule"])}
        return make_dataclass("Random", fields, bases=(ao.Policy,), namespace=methods, kw_only=True)


@st.composite
def random_rules(draw):
    """Each line makes an element, a number for each array, or a scalar, from earlier ones."""
    fields = draw(st.lists(st.sampled_from(FIELD_NAMES), min_size=2, max_size=2, unique=True))
    m, start, size, value = draw(st.permutations(STATE_NAMES))[:4]
    known = {
        "e": ["point", "gradient", f"state.{m}", f"state.{start}"],
        "a": ["ao.norm(gradient)", f"state.{size}"],
        "s": ["lr", *fields, f"state.{value}", "(1 / t)"],
    }
    forms = [("e", form) for form in ELEMENT_FORMS] + [("a", form) for form in ARRAY_FORMS]
    forms += [("s", form) for form in SCALAR_FORMS + TOTAL_FORMS * draw(st.integers(0, 2))]
    lines = []
    for i, (level, form) in enumerate(draw(st.lists(st.sampled_from(forms), max_size=12))):
        while "{" in form:
            wanted = form[form.index("{") + 1]
            form = form.replace(f"{{{wanted}}}", draw(st.sampled_from(known[wanted][::-1])), 1)
        lines += [f"v{i} = {form}", f"v{i} = v{i} / (1 + abs(v{i}))"][: draw(st.integers(1, 2))]
        known[level].append(f"v{i}")
    e, a, s = (" + ".join(known[level][-4:]) for level in "eas")
    lines += [f"e, a, s = {e}, {a}, {s}", "e, a, s = (v / (1 + abs(v)) for v in (e, a, s))"]
    body = "\n    ".join(lines)
    source = f"""
class State(NamedTuple):
    {m}: ao.Array
    {start}: ao.StartsAtX
    {size}: ao.PerArray
    {value}: float = 0.5

def rule(point, gradient, state: State, t, *, lr, {", ".join(fields)}):
    xp = array_namespace(point)
    {body}
    return -lr * (e + s * a * gradient), State(e, state.{start}, a, s)
"""
    return RandomRule(source, fields, "add_up" in body)
