"""`minimize` as a custom method of `scipy.optimize.minimize`."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from scipy.optimize import OptimizeResult
lazy from scipy.optimize import minimize as scipy_minimize

from .._ending import Status
from .._policy.fields import own_copy
from .._policy.policy import Policy, check_policy_argument, unwrapped
from .minimize import minimize
from .run import Run

OPTIONS = ("maxiter", "maxfev", "gtol", "tol", "disp", "progress")
STOPPED_BY_CALLBACK = 99  # as in SciPy's own methods


@dataclass(frozen=True)
class ScipyMethod:
    policy: Policy

    def __call__(
        self,
        fun: Any,
        x0: Any,
        args: Any = (),
        *,
        jac: Any = None,
        hess: Any = None,
        hessp: Any = None,
        bounds: Any = None,
        constraints: Any = (),
        callback: Any = None,
        **options: Any,
    ) -> Any:
        if constraints:
            raise ValueError("this method takes bounds, but no constraints; see the project option")
        for name in options.keys() - set(OPTIONS):
            # SciPy passes its own arguments among the options, and a later version may add some.
            if name not in inspect.signature(scipy_minimize).parameters:
                raise ValueError(f"unknown option {name!r}; the options are {', '.join(OPTIONS)}")
        if jac is None:
            raise TypeError("this method needs jac=, a function or True; it takes no differences")
        if hasattr(fun, "fun") and getattr(jac, "__self__", jac) is fun:
            # For jac=True SciPy caches on x, and so would not call a noisy function at a bound.
            fun, jac = fun.fun, True
        policy, x0 = self.policy, np.asarray(x0)
        if bounds is not None:
            if unwrapped(policy)[0].bounds is not None:
                raise ValueError("bounds are given to both the policy and minimize")
            policy = own_copy(policy).set_params(bounds=_limits(bounds, x0.size))

        result = minimize(
            fun,
            x0,
            policy,
            jac=jac,
            args=args,
            maxiter=options.get("maxiter"),
            maxfev=options.get("maxfev"),
            gtol=options.get("gtol", options.get("tol")),
            callbacks=[_adapted(callback, OptimizeResult)] if callback else [],
            progress=options.get("progress", False),
        )
        if result.status is Status.INTERRUPTED:
            raise KeyboardInterrupt  # or an outer loop, such as basinhopping, would go on
        if options.get("disp"):
            print(result)
        outcome = OptimizeResult(vars(result), njev=result.nfev, status=int(result.status))
        if result.status is Status.STOPPED:
            outcome.update(success=False, status=STOPPED_BY_CALLBACK)
        return outcome


def _limits(bounds: Any, size: int) -> tuple[Any, Any]:
    if hasattr(bounds, "lb"):
        low, high = bounds.lb, bounds.ub
    else:
        low = [-np.inf if pair[0] is None else pair[0] for pair in bounds]
        high = [np.inf if pair[1] is None else pair[1] for pair in bounds]
    if np.size(low) not in (1, size):
        raise ValueError(f"there are {np.size(low)} bounds for {size} parameters")
    return np.full(size, np.ravel(low), float), np.full(size, np.ravel(high), float)


def _adapted(callback: Any, result_type: Any) -> Any:
    """SciPy tells its two kinds of callback apart by the name of their parameter."""
    try:
        takes_result = set(inspect.signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # some built-ins have no signature
        takes_result = False

    def scipy_callback(run: Run) -> None:
        if takes_result:
            callback(intermediate_result=result_type(x=run.x, fun=run.loss, nit=run.step))
        else:
            callback(run.x)

    return scipy_callback


def scipy_method(policy: Policy) -> ScipyMethod:
    """Return a picklable `method=` for `scipy.optimize.minimize`.

    Its options are `maxiter`, `maxfev`, `gtol` (or `tol`), `disp` and `progress`.
    """
    check_policy_argument(policy)
    return ScipyMethod(own_copy(policy))
