"""Handing the L2 penalty's slope to the step, which adds it without another pass over memory."""

import math

import numpy as np

from .._arrays.types import Array
from .._policy.policy import Policy, Wrapper, rule_decays

FEWEST_COEFFICIENTS = 1 << 15
"""With fewer, the pass costs less than the extra group."""
_OPTIONS_THAT_WOULD_DIFFER = (
    "weight_decay", "decoupled_weight_decay", "maximize", "clip_value", "clip_norm", "groups",
)  # fmt: skip


def fuse_penalty(policy: Policy, coefs: list[Array]) -> Array | None:
    """Give the policy a decay of the coefficients, if that does just what the penalty would.

    Return the decay, as a 0-d array to set for each batch.
    """
    if sum(math.prod(coef.shape) for coef in coefs) < FEWEST_COEFFICIENTS:
        return None
    if isinstance(policy, Wrapper) or rule_decays(type(policy)) or policy.accumulate > 1:
        return None
    if any(getattr(policy, name) for name in _OPTIONS_THAT_WOULD_DIFFER):
        return None
    policy.groups = {"coefs/*": {"weight_decay": (decay := np.zeros(()))}}
    return decay
