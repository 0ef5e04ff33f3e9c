"""The test behind `gtol`. It is recorded and run like a step, and so knows the same options."""

from .._arrays.types import Traced, Tree
from .._policy.policy import Policy
from .._policy.settings import settings_of
from .._state.state import State
from .checks import READ, G
from .options import Options
from .plan import planned


def count_too_large(options: Options, gtol: Traced) -> Traced:
    """The entries of the projected gradient: what the policy may not follow does not count."""
    x, g = options.stored_x, options.descending(options.trace.load(G))
    if not options.policy.decoupled_weight_decay and (decaying := options.decaying(x)) is not None:
        g = g + options.policy.weight_decay * decaying
    g = options.free_part(x, g)
    if options.policy.project is not None:
        g = x - options.projected(x - g)
    return options.trace.sum(options.xp.where(abs(g) <= gtol, 0.0, 1.0))


class Stationarity:
    def __init__(self, gtol: float, backend: str | None) -> None:
        self._gtol, self._backend, self._state = gtol, backend, State()

    def holds(self, policy: Policy, t: int, params: Tree, grads: Tree) -> bool:
        settings = settings_of(policy)
        numbers = settings.at(t, None) if settings.has_schedules else settings.numbers
        plan, arrays, self._state = planned(
            count_too_large, settings, params, grads, self._state, READ, self._backend
        )
        return not any(
            count for _, count in plan.run(self._state, arrays, None, (numbers, self._gtol))
        )
