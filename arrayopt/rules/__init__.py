"""Update functions, each pure and for one array of any array API library, and their policies.

Every function takes `(x, g, state, t)` and its hyperparameters by keyword, and returns the step
to add to `x` and the next state. `t` counts from 1; `policy.init_state(x)` makes the first state.

In the equations, a ⇐_β b means a ← βa + (1 − β)b, m̂ = m/(1 − β₁ᵗ) and v̂ = v/(1 − β₂ᵗ).
"""

import lazy_loader

# The names are in __init__.pyi. Importing each on first use shortens the start of a program.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
