"""Random rules, options and missing gradients give the numbers of direct calls on every back end.

For a long run, add `--hypothesis-profile long`.
"""

from types import SimpleNamespace

import numpy as np
import pytest
from array_api_compat import array_namespace
from hypothesis import given, settings
from hypothesis import strategies as st

import arrayopt as ao

from ..policies import random_run
from ..step import by_hand
from ..ways import EMULATED, FUSED, PORTABLE, Way, assert_close
from .random_rules import random_rules

SHAPES = [(3, 2), (19,), (2,), (5,)]
STEPS = 7


def in_ball(x):
    return x / max(1.0, float(array_namespace(x).sum(x * x)) ** 0.5 / 1.5)


PER_LEAF_OPTIONS = {
    "maximize": st.booleans(),
    "clip_value": st.sampled_from([0.5, 1.5]),
    "weight_decay": st.sampled_from([0.0, 0.1, 0.3]),
    "decoupled_weight_decay": st.booleans(),
    "l1": st.sampled_from([0.0, 0.3, np.array([0.6])]),
    "x_scale": st.sampled_from([1.0, 0.5, np.array([3.0]), "x0"]),
    "lr_scale": st.sampled_from([0.0, 0.5, np.array([2.0])]),
    "bounds": st.sampled_from([(-0.7, None), (-1.0, 0.9), (None, np.array([0.4]))]),
    "project": st.just(in_ball),
    "average": st.sampled_from([0.5, "uniform"]),
}
WHOLE_MODEL_OPTIONS = {
    "accumulate": st.integers(1, 3),
    "clip_norm": st.sampled_from([1.0, 5.0]),
    "nonfinite": st.just("propagate"),
}


@st.composite
def cases(draw):
    rule = draw(random_rules())
    rates = st.sampled_from([0.05, 0.5, ao.schedules.Linear(0.6, 0.1, 4)])
    own = {"lr": rates} | dict.fromkeys(rule.fields, st.sampled_from([-1.0, 0.25, 1.0]))
    options = draw(st.fixed_dictionaries({}, optional=PER_LEAF_OPTIONS | WHOLE_MODEL_OPTIONS | own))
    entries = st.fixed_dictionaries(
        {}, optional=PER_LEAF_OPTIONS | ({} if rule.has_totals else own)
    )
    groups = draw(st.dictionaries(st.sampled_from("012"), entries, max_size=2))
    missing = draw(st.lists(st.sets(st.integers(0, 3)), min_size=STEPS, max_size=STEPS))
    return rule, options | {"groups": groups or None}, draw(st.sampled_from([None, 2])), missing


class NeedsTotal(Exception):
    pass


class Reference:
    """The documented order of the options, in plain NumPy, around direct calls of the rule."""

    def __init__(self, rule, options, period, xs):
        self.rule, self.period, self.t, self.held = rule, period, 0, 0
        self.policy_type = rule.policy_type(self.totals)
        self.policy, self.shared = self.policy_type(**options), (0, 0.5)
        self.leaves = [SimpleNamespace(x=x, t=0, gradients=[], iterates=[]) for x in xs]
        for i, leaf in enumerate(self.leaves):
            entry = (self.policy.groups or {}).get(str(i), {})
            leaf.policy = self.policy_type(**options | entry | {"groups": None})

    def totals(self, *arrays):
        if (known := next(self.known, None)) is None:
            raise NeedsTotal([array.sum() for array in arrays])
        return known

    def call_rule(self, leaves):
        """Run the rule on every leaf, again and again until all of its totals are known."""
        known = []
        while True:
            results, terms = [], []
            for leaf in leaves:
                self.known, state, t = iter(known), leaf.state, leaf.t
                if self.rule.has_totals:
                    t, state = self.shared[0] + 1, type(state)(*state[:-1], self.shared[1])
                values = {name: getattr(leaf.policy, name) for name in self.rule.fields}
                try:
                    x, g = leaf.x / leaf.unit, leaf.g * leaf.unit
                    results.append(leaf.policy.rule(x, g, state, t, lr=leaf.lr, **values))
                except NeedsTotal as need:
                    terms.append(need.args[0])
            if not terms:
                return results
            known.append(np.sum(terms, axis=0).tolist())

    def step(self, grads):
        for leaf, g in zip(self.leaves, grads, strict=True):
            leaf.gradients += [] if g is None else [g]
        self.held = (self.held + 1) % self.policy.accumulate
        if not self.held:
            self.move([leaf for leaf in self.leaves if leaf.gradients])
            self.t += 1
            for leaf in self.leaves:
                leaf.iterates.append(leaf.x)
        return [leaf.x for leaf in self.leaves]

    def move(self, leaves):
        for leaf in leaves:
            policy, limit = leaf.policy, leaf.policy.clip_value or np.inf
            mean = (-1 if policy.maximize else 1) * sum(leaf.gradients) / policy.accumulate
            leaf.g, leaf.gradients, leaf.t = np.clip(mean, -limit, limit), [], leaf.t + 1
            leaf.lr = policy.lr(self.t) if callable(policy.lr) else policy.lr
            if leaf.t == 1:
                leaf.unit = abs(leaf.x) if isinstance(policy.x_scale, str) else policy.x_scale
                leaf.state, leaf.slow = policy.init_state(leaf.x / leaf.unit), leaf.x
        norm = np.sqrt(sum(np.sum(by_hand.free_part(e.policy, e.x, e.g) ** 2) for e in leaves))
        for leaf in leaves:
            decay = leaf.policy.weight_decay * (not leaf.policy.decoupled_weight_decay)
            g = by_hand.clipped(leaf.g, norm, self.policy.clip_norm or np.inf) + decay * leaf.x
            leaf.g = by_hand.slope_for_rule(leaf.policy, leaf.x, g)
        for leaf, (step, leaf.state) in zip(leaves, self.call_rule(leaves), strict=True):
            policy = leaf.policy
            decay = leaf.lr * policy.weight_decay * policy.decoupled_weight_decay
            x = leaf.x + policy.lr_scale * (leaf.unit * step - decay * leaf.x)
            if self.period and not leaf.t % self.period:
                x = leaf.slow = (leaf.slow + x) / 2
            leaf.x = by_hand.held(policy, leaf.x, leaf.g, x)
        if leaves:
            self.shared = self.shared[0] + 1, leaves[0].state[-1]

    def averaged(self):
        def average(leaf):
            if not (leaf.policy.average and leaf.iterates):
                return leaf.x
            decay = 1 if leaf.policy.average == "uniform" else leaf.policy.average
            mean = np.average(leaf.iterates[::-1], 0, decay ** np.arange(len(leaf.iterates)))
            return by_hand.projected(leaf.policy, mean)

        return list(map(average, self.leaves))


def check(ways, rule, options, period, missing):
    xs, all_grads = random_run(0, SHAPES, STEPS)
    policy = rule.policy_type()(**options)
    policy = ao.Lookahead(policy, period) if period else policy
    reference, runs = Reference(rule, options, period, xs), [way.start(policy, xs) for way in ways]
    for grads, absent in zip(all_grads, missing, strict=True):
        grads = [None if i in absent else g for i, g in enumerate(grads)]
        expected = reference.step(grads)
        for run in runs:
            assert_close(run.step(grads), expected, 1e-7, 1e-9)
    for run in runs if options.get("average") else ():
        assert_close(run.averaged(), reference.averaged(), 1e-7, 1e-9)


@settings(max_examples=2 * settings.default.max_examples)
@given(cases())
def test_on_the_cpu(case):
    check([FUSED, PORTABLE, Way("numpy", "update"), Way("array_api_strict", "update")], *case)


@pytest.mark.emulated
@settings(max_examples=settings.default.max_examples // 2)
@given(cases())
def test_on_emulated_cuda(case):
    check([EMULATED, Way("cupy", "update", emulated=True)], *case)
