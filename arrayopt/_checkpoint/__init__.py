"""Saving a run to one file, and loading it. docs/checkpoints.md describes the format."""

from typing import Any

from .._arrays.types import Tree
from .._optimizer import Optimizer
from .._policy.policy import Policy
from .._policy.settings import settings_of
from .._state.migration import RUN_KEY
from .._state.state_dict import checked_state
from . import archive
from .values import Decoder, Encoder, UserCodeError, without_classes

FORMAT, VERSION = "arrayopt", 2


def save(file: archive.File, opt: Optimizer, params: Tree = None) -> None:
    """Write an optimizer, and optionally parameters, to one `.npz` file with no pickle in it.

    `file` is a path, used as it is, or a binary file. A path is replaced atomically: if the save
    fails or is killed, the old file stays whole.
    """
    if not isinstance(opt, Optimizer):
        raise TypeError(f"expected an Optimizer to save, got a {type(opt).__name__}")
    encoder = Encoder()
    with opt._holding():  # NumPy's arrays are written from where they are
        run = (state := opt._state.__getstate__(copy=False))[RUN_KEY]
        if "minimize" in run["extra"]:  # which holds copies of the parameters
            run["extra"] = run["extra"] | {"minimize": without_classes(run["extra"]["minimize"])}
        header = {
            "format": FORMAT,
            "version": VERSION,
            "policy": encoder.encode(opt.policy, "policy", allow_code=True),
            "backend": opt._backend,
            "state": encoder.encode(state, "state"),
            "params": encoder.encode(without_classes(params), "params"),
        }
        archive.write(file, header, encoder.arrays)


def load(
    file: archive.File, policy: Policy | None = None, *, comm: Any = None, parallel: Any = None
) -> tuple[Optimizer, Any]:
    """Return the optimizer and the parameters, or None, that `save` wrote. Arrays are NumPy's.

    `policy` takes the place of the saved one, and is needed if that held code of your own.
    `comm` and `parallel` go to the `Optimizer`. Loading runs no code from the file.
    """
    header, arrays = archive.read(file)
    name = archive.describe(file)
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError(f"{name} is not an arrayopt checkpoint")
    if header.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{name} has format version {header.get('version')!r}, and this arrayopt reads "
            f"up to version {VERSION}; a newer file needs a newer arrayopt"
        )
    decoder = Decoder(arrays)
    try:
        chosen = decoder.decode(header["policy"]) if policy is None else policy
        state, params = decoder.decode(header["state"]), decoder.decode(header["params"])
        backend = header["backend"]
    except UserCodeError as code:
        raise ValueError(
            f"the policy in {name} holds your own code, {code}; pass it as load(file, policy=...)"
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{name} is damaged: {error!r}") from None
    opt = Optimizer(chosen, backend=backend, comm=comm, parallel=parallel)
    opt._state = checked_state(state, settings_of(opt.policy), opt._state, copy=False)
    return opt, params
