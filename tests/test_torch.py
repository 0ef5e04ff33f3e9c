"""arrayopt.torch, beside torch's own optimizers; and the fused path on torch's and JAX's memory."""

import copy
import pickle

import numpy as np
import pytest
lazy import equinox
lazy import jax
lazy import torch

import arrayopt as ao
lazy from arrayopt.torch import Optimizer

from .ways import assert_close, assert_same

ON_CPU = pytest.param("cpu", marks=pytest.mark.frameworks)
every_device = pytest.mark.parametrize(
    "device", [ON_CPU, pytest.param("cuda", marks=pytest.mark.gpu)]
)
frameworks = pytest.mark.frameworks


def network(device="cpu", dtype="float64"):
    torch.manual_seed(0)
    layers = torch.nn.Conv1d(1, 4, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(24, 3)
    return torch.nn.Sequential(*layers).to(device, getattr(torch, dtype))


def loss_of(model, step=0):
    like, rng = next(model.parameters()), np.random.default_rng(step)
    X = torch.tensor(rng.standard_normal((32, 1, 8))).to(like)
    return torch.nn.functional.cross_entropy(model(X), X[:, 0, :3].argmax(1))


def train(model, opt, steps, scheduler=None):
    for step in steps:
        opt.zero_grad()
        loss_of(model, step).backward()
        opt.step()
        if scheduler:
            scheduler.step()
    return weights(model)


def weights(model):
    return [x.detach().double().cpu().numpy().copy() for x in model.parameters()]


def in_groups(model):
    vectors, rest = ([x for x in model.parameters() if (x.ndim < 2) == k] for k in (True, False))
    return [{"params": vectors, "weight_decay": 0, "lr": 0.03}, {"params": rest, "name": "rest"}]


SCHEDULERS = {
    "none": lambda opt: None,
    "one cycle": lambda opt: torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, 61),
    "warm-up": lambda opt: torch.optim.lr_scheduler.LambdaLR(opt, lambda t: min(t / 9, 1)),
}


@every_device
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(
    "listed", [lambda m: m.parameters(), lambda m: m.named_parameters(), in_groups]
)
def test_adamw_equals_torchs_on_a_training_run(device, listed, scheduler):
    ours, theirs = network(device), network(device)
    opt = Optimizer(listed(ours), ao.AdamW(lr=0.01, weight_decay=0.1))
    peer = torch.optim.AdamW(listed(theirs), lr=0.01, weight_decay=0.1)
    found = train(ours, opt, range(60), SCHEDULERS[scheduler](opt))
    assert_close(found, train(theirs, peer, range(60), SCHEDULERS[scheduler](peer)), 1e-8)
    assert loss_of(ours) < loss_of(network(device)) / 2
    assert opt.inner.backend == ("llvm" if device == "cpu" else "cuda")


@frameworks
def test_a_scheduler_scales_the_rates_of_the_policys_own_groups():
    groups = {lambda _, x: x.dim() < 2: {"weight_decay": 0, "lr": 0.03}}
    ours, theirs = network(), network()
    opt = Optimizer(ours.named_parameters(), ao.AdamW(lr=0.01, weight_decay=0.1, groups=groups))
    peer = torch.optim.AdamW(in_groups(theirs), lr=0.01, weight_decay=0.1)
    runs = (ours, opt), (theirs, peer)
    assert_close(*(train(m, o, range(12), SCHEDULERS["warm-up"](o)) for m, o in runs))


@every_device
@pytest.mark.parametrize(
    "policy", [ao.YellowFin(), ao.Lookahead(ao.Padam(accumulate=2)), ao.Adafactor()]
)
def test_a_state_dict_passes_through_torch_load_and_other_names(device, policy, tmp_path):
    model = network(device, "float32")
    train(model, opt := Optimizer(model.parameters(), policy), range(5))
    torch.save(opt.state_dict(), tmp_path / "opt")
    twin, (copied, copied_opt) = copy.deepcopy(model), pickle.loads(pickle.dumps((model, opt)))
    (loaded := Optimizer(twin.named_parameters(), policy)).load_state_dict(
        torch.load(tmp_path / "opt")
    )
    expected = train(model, opt, range(5, 9))
    assert_same(train(twin, loaded, range(5, 9)), expected)
    assert_same(train(copied, copied_opt, range(5, 9)), expected)


@every_device
def test_lbfgs_takes_a_closure_and_bounds(device):
    model = network(device)
    opt = Optimizer(model.parameters(), ao.LBFGS(bounds=(-0.4, 0.4), weight_decay=0.01))

    def closure():
        (loss := loss_of(model)).backward()
        return loss

    while not opt.inner.ending:
        loss = opt.step(closure)
    assert opt.inner.ending.has_converged
    assert loss.item() == pytest.approx(loss_of(model).item())
    assert max(abs(each).max() for each in weights(model)) == 0.4

    before, opt = weights(model), Optimizer(model.parameters(), ao.LBFGS())
    calls = iter([closure])
    with pytest.raises(StopIteration):
        opt.step(lambda: next(calls)())
    assert_same(weights(model), before)


@every_device
def test_the_gradient_scaler_unscales_and_skips(device):
    model, twin = network(device, "float32"), network(device, "float32")
    opt, scaler = Optimizer(model.parameters(), ao.Padam()), torch.amp.GradScaler(device)
    for step, factor in (0, 1), (9, np.inf), (1, 1):
        opt.zero_grad()
        scaler.scale(loss_of(model, step) * factor).backward()
        scaler.step(opt)
        scaler.update()
    assert_close(
        weights(model), train(twin, Optimizer(twin.parameters(), ao.Padam()), range(2)), 1e-5
    )


@every_device
@pytest.mark.parametrize("backend", [None, "array-api"])
def test_a_sparse_embedding_takes_the_steps_of_sparse_adam(device, backend):
    table = torch.nn.Embedding(9, 2, sparse=True, device=device, dtype=torch.float64)
    twin, opt = copy.deepcopy(table), ao.Optimizer(ao.Adam(lr=0.1, eps=1e-30), backend=backend)
    peer = torch.optim.SparseAdam(twin.parameters(), lr=0.1, eps=1e-30)
    for rows in ([1, 1, 4], [4, 7], [1]):
        for model in (table, twin):
            model.zero_grad()
            model(torch.tensor(rows, device=device)).pow(2).sum().backward()
        opt.step(table.weight, table.weight.grad)
        peer.step()
    assert_close(weights(table), weights(twin))


@frameworks
def test_a_group_may_be_added_and_a_wrong_one_is_refused():
    ours, theirs = network(), network()
    runs = {
        ours: Optimizer(ours[0].parameters(), ao.Adam(lr=0.01)),
        theirs: torch.optim.Adam(theirs[0].parameters(), lr=0.01),
    }
    for model, opt in runs.items():
        train(model, opt, range(3))
        opt.add_param_group({"params": model[3].parameters(), "lr": 0.1, "eps": 1e-3})
        train(model, opt, range(3))
    assert_close(weights(ours), weights(theirs))
    with pytest.raises(ValueError, match="no field 'momentum'"):
        Optimizer([{"params": ours.parameters(), "momentum": 0.9}], ao.Adam())
    with pytest.raises(ValueError, match="but not in both"):
        Optimizer(in_groups(ours), ao.Adam(groups={"0": {"lr": 1}}))
    with pytest.raises(TypeError, match="needs a closure"):
        Optimizer(ours.parameters(), ao.LBFGS()).step()


@every_device
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_step_is_fused_in_place_and_a_pending_backward_pass_sees_it(device, dtype):
    x = torch.ones(3, 2, dtype=getattr(torch, dtype), device=device).T.requires_grad_()
    idle, opt, address = (
        x.detach().clone().requires_grad_(),
        ao.Optimizer(ao.Adam(lr=0.5)),
        x.data_ptr(),
    )
    pending, unaffected = (x * x).sum(), (idle * idle).sum()
    opt.step([x, idle], [torch.ones_like(x), None])
    assert (opt.backend != "array-api", x.data_ptr(), x.tolist()) == (
        True,
        address,
        [[0.5] * 3] * 2,
    )
    assert (type(opt.state["0"].m), opt.state["0"].m.device) == (torch.Tensor, x.device)
    unaffected.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


@pytest.mark.gpu
def test_a_step_runs_on_torchs_current_stream():
    opt, x = ao.Optimizer(ao.Adam(lr=0.5, nonfinite="propagate")), torch.ones(99, device="cuda")
    opt.step(x, g := torch.zeros_like(x))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        opt.step(x, g.add_(1))
        assert x.max() < 0.7
    assert opt.state_dict()[""]["m"].min() > 0


@frameworks
def test_a_users_projection_gets_tensors():
    opt = ao.Optimizer(ao.SGD(lr=1, project=lambda x: x.clamp(min=0)))
    assert opt.step(torch.ones(2), torch.tensor([3.0, -1])).tolist() == [0, 2]


@frameworks
@pytest.mark.parametrize("policy", [ao.Adam(lr=0.01), ao.LBFGS()])
def test_an_equinox_module_trains_and_keeps_its_settings(policy, tmp_path):
    mlp = equinox.nn.MLP(2, 1, 4, 1, jax.numpy.tanh, key=jax.random.key(0))
    model = equinox.nn.Sequential([mlp, equinox.nn.Dropout(0.25, inference=True)])
    X = jax.random.normal(jax.random.key(1), (9, 2))

    @equinox.filter_jit
    @equinox.filter_value_and_grad
    def fun(model):
        return ((jax.vmap(model)(X)[:, 0] - X[:, 0] * X[:, 1]) ** 2).mean()

    def run(steps, **arguments):
        return ao.minimize(fun, model, policy, jac=True, maxiter=steps, **arguments)

    run(9, callbacks=(checkpoint := ao.Checkpoint(tmp_path / "run")))
    result = run(99, callbacks=checkpoint)
    assert equinox.tree_equal(result.x, run(99).x)
    assert (result.fun < fun(model)[0] / 3, result.x[1].p) == (True, 0.25)
    assert "layers/0/layers/1/bias" in result.optimizer.state
    assert result.optimizer.backend == ("array-api" if policy.searches else "llvm")


@frameworks
def test_a_python_float_beside_jax_arrays_resumes_and_averages(tmp_path):
    x, opt = {"w": jax.numpy.ones(2, "f4"), "b": 1.0}, ao.Optimizer(ao.SGD(lr=1, average=0.5))
    with jax.enable_x64(False):
        x = opt.update(x, x)
        assert opt.averaged(x)["b"] == x["b"] == 0
        ao.save(tmp_path / "run", opt)
        assert ao.load(tmp_path / "run")[0].update(x, x)["b"] == 0


@frameworks
def test_tensors_can_still_be_resized_after_a_step():
    opt, x, g = ao.Optimizer(ao.SGD(lr=1)), torch.ones(4), torch.ones(4)
    opt.step(x, g)
    opt.reset()
    assert opt.step(x.resize_(999).fill_(3), g.resize_(999).fill_(1)).unique().tolist() == [2]


@frameworks
def test_groups_as_torch_users_edit_them(tmp_path):
    x, index = torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.arange(2), False)
    x.grad, ball = torch.ones(2), ao.projections.Ball(9)
    group = {"params": [x, index], "initial_lr": 0.5, "project": ball}
    opt = Optimizer([group], ao.SGD(lr=0.5))
    opt.inner.policy.maximize = True
    torch.optim.lr_scheduler.StepLR(opt, 1, 0.5, last_epoch=0)
    opt.step()
    assert x.tolist() == [1.25, 1.25]
    torch.save(opt.state_dict(), tmp_path / "opt")
    opt.load_state_dict(torch.load(tmp_path / "opt"))
    assert opt.param_groups[0]["project"] == ball
    opt.param_groups[0]["params"][0] = x.detach()
    with pytest.raises(ValueError, match="have been edited"):
        opt.step()

    Optimizer([("x", x)], ao.SGD(lr=0, groups={"x": {"lr": 0.25}})).step()
    assert x.tolist() == [1, 1]


@frameworks
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_jax_results_stay_as_they_were_returned(dtype):
    opt, x = ao.Optimizer(ao.SGD(lr=1)), [jax.numpy.zeros(n, dtype) for n in (3, 400_000)]
    grads = [each + 1 for each in x]
    first = opt.update(x, grads)
    second = opt.update(first, grads)
    assert [(each.dtype, float(each.mean())) for each in first + second] == [(dtype, -1)] * 2 + [
        (dtype, -2)
    ] * 2
