"""What is particular to torch and JAX. The rest of the suite reaches them through `way`."""

import importlib

import numpy as np
import pytest

import arrayopt as ao

from ..policies import random_run
from ..ways import FUSED, assert_close

pytestmark = pytest.mark.frameworks


@pytest.fixture
def torch():
    return importlib.import_module("torch")


@pytest.fixture
def jax():
    return importlib.import_module("jax")


@pytest.mark.parametrize("name", ["Adadelta", "Adam", "AdamW", "SGD"])
def test_defaults_match_torch(torch, name):
    [x], grads = random_run(0, [(7,)], 20)
    tensor = torch.tensor(x)
    theirs, ours = getattr(torch.optim, name)([tensor]), FUSED.start(getattr(ao, name)(), x)
    for [g] in grads:
        tensor.grad = torch.tensor(g)
        theirs.step()
        assert_close(ours.step(g), tensor.numpy())


def test_a_tensor_that_requires_grad_is_stepped_and_autograd_notices(torch):
    w = torch.nn.Parameter(torch.ones(2))
    pending = (w * w).sum()
    ao.Optimizer(ao.SGD(lr=0.5)).step(w, torch.ones(2))
    assert w.tolist() == [0.5, 0.5]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


def test_tied_tensors_are_refused(torch):
    w = torch.ones(2, 2)
    with pytest.raises(ValueError, match="share memory"):
        ao.Optimizer(ao.SGD()).step([w, w.T], [w + 1, w + 1])


def test_step_refuses_jax_arrays(jax):
    with pytest.raises(ValueError, match=r"read-only jax array.*arrayopt\.update"):
        ao.Optimizer(ao.SGD()).step(jax.numpy.ones(2), jax.numpy.ones(2))


def test_framework_gradients_for_numpy_parameters(torch, jax):
    x, opt = np.zeros(2), ao.Optimizer(ao.SGD(lr=1))
    opt.step(x, jax.numpy.ones(2))
    opt.step(x, torch.ones(2, requires_grad=True))
    assert x.tolist() == [-2, -2]


def test_an_elementwise_update_function_runs_under_jit(jax):
    x = jax.numpy.zeros(2)

    @jax.jit
    def step(g, state, t):
        return ao.rules.adam(
            x, g, state, t, lr=0.1, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False
        )

    assert_close(np.asarray(step(x + 1, ao.Adam().init_state(x), 1)[0]), -0.1, 1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adadelta", {"weight_decay": 0.1}),
        ("Adam", {"amsgrad": True, "maximize": True}),
        ("AdamW", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_complex_runs_with_clipping_match_torch(torch, name, settings):
    x, *grads = np.random.default_rng(0).standard_normal((21, 5, 2)).view(complex)
    tensor = torch.tensor(x)
    theirs = getattr(torch.optim, name)([tensor], **settings)
    ours = FUSED.start(getattr(ao, name)(clip_norm=3, **settings), x)
    for g in grads:
        tensor.grad = torch.tensor(g) * min(1, 3 / np.linalg.norm(g))
        theirs.step()
        assert_close(ours.step(g), tensor.numpy())


def test_an_iterable_constant_draws_no_warning_from_jax(jax):
    class Names:
        def __iter__(self):
            return iter("ab")

    params = {"w": np.ones(1), "names": Names()}
    ao.Optimizer(ao.SGD(lr=1)).step(params, {"w": np.ones(1), "names": None})
    assert params["w"] == 0
