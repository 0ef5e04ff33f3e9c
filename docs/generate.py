"""Write rules.md from the policies, and draw the plots of choosing.md and performance.md."""

import dataclasses
import inspect
import runpy
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import arrayopt as ao
from arrayopt._policy.fields import fields_of
from arrayopt._policy.reach import reach_of
from arrayopt._policy.signature import signature_of

HERE = Path(__file__).parent
POLICIES = sorted((n for n in ao.rules.__all__ if n[0].isupper()), key=str.lower)

INTRODUCTION = """# Rules

<!-- Written by generate.py from the policies. -->

Every policy also takes the shared [options](options.md). In the equations, a ⇐_β b means
a ← βa + (1 − β)b, m̂ = m/(1 − β₁ᵗ) and v̂ = v/(1 − β₂ᵗ). State starts at zero unless stated. A rule
marked *whole model* sums over all the arrays that it steps.

| Policy | Function | Default rate | Weight decay | State arrays | Whole model |
|---|---|---|---|---|---|"""


def overview(name):
    kind = getattr(ao, name)
    rule, fields = signature_of(kind.rule), fields_of(kind)
    decay = "decoupled" if fields["decoupled_weight_decay"].default else "L2"
    decay = "its own" if "weight_decay" in rule.hyperparameters else decay
    rate, decay = (fields["lr"].default, decay) if "lr" in fields else ("", "")
    if amount := fields["weight_decay"].default:
        decay += f", {amount}"
    arrays = ", ".join(f"`{field}`" for field in rule.fields)
    required = [key for key, field in fields.items() if field.default is dataclasses.MISSING]
    spans_model = (
        "lr" in fields and reach_of(kind.rule, kind(**dict.fromkeys(required, 1))).spans_model
    )
    cells = f"[{name}](#{name.lower()})", f"`{rule.name}`", rate, decay, arrays
    return f"| {' | '.join(map(str, cells))} | {'yes' * spans_model} |"


def default_of(field):
    return "required" if field.default is dataclasses.MISSING else f"`{field.default!r}`"


def section(name):
    kind = getattr(ao, name)
    text = inspect.cleandoc(kind.__doc__).partition("\n\n>>>")[0]
    rows = [
        f"| `{field.name}` | {default_of(field)} | {field.range}{' or None' * field.optional} |"
        for field in fields_of(kind).values()
        if field.name not in fields_of(ao.Policy)
    ]
    return "\n".join(
        [f"\n## {name}\n\n{text}\n\n| Field | Default | Range |\n|---|---|---|", *rows]
    )


def rules_page():
    return "\n".join([INTRODUCTION, *map(overview, POLICIES), *map(section, POLICIES)]) + "\n"


def final_loss(example, data, policy, scale):
    """After 10 epochs of the digits MLP, with the loss multiplied by `scale`."""
    params, opt = example["new_model"](), ao.Optimizer(policy)
    try:
        for batch in ao.minibatches(*data):
            opt.step(params, [scale * g for g in example["loss_and_grads"](params, *batch)[1]])
    except ao.NonFiniteError:
        return np.inf
    return example["loss_and_grads"](params, *data)[0]


def draw_comparison(file, points=17):
    example = runpy.run_path(str(HERE / "examples/digits_mlp.py"))
    X, _, y, _ = example["load_data"]()
    policies = [
        ao.Adadelta(),
        ao.Padam(),
        ao.YellowFin(),
        ao.Adam(),
        ao.SGD(momentum=0.9),
        ao.Prodigy(),
    ]
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_rate, by_scale = figure.subplots(1, 2, sharey=True)
    factors, scales = np.geomspace(1e-2, 1e3, points), np.geomspace(1e-4, 1e4, points)
    for policy in policies:
        rated = (dataclasses.replace(policy, lr=policy.lr * factor) for factor in factors)
        losses = [final_loss(example, (X, y), each, 1) for each in rated]
        by_rate.loglog(factors, np.minimum(losses, 9), ".-", label=type(policy).__name__)
        losses = [final_loss(example, (X, y), policy, scale) for scale in scales]
        by_scale.loglog(scales, np.minimum(losses, 9), ".-")
    by_rate.set(xlabel="lr, as a multiple of the default", ylabel="training loss after 10 epochs")
    by_scale.set(xlabel="scale of the loss, at the default lr", ylim=(2e-3, 4))
    figure.legend(loc="outside upper center", ncols=len(policies), frameon=False)
    figure.savefig(file, dpi=100)


def draw_speed(file):
    """From the first table of performance.md."""
    lines = (HERE / "performance.md").read_text(encoding="utf-8").partition("| rule | model")[2]
    rows = [line.strip("| ").split(" | ") for line in lines.partition("\n\n")[0].splitlines()[2:]]
    rules, models = (list(dict.fromkeys(row[i] for row in rows)) for i in (0, 1))
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for i, rule in enumerate(rules):
        ratios = np.array([float(row[-1]) for row in rows if row[0] == rule])
        axes.bar(np.arange(len(models)) + 0.2 * i - 0.3, ratios - 1, 0.2, bottom=1, label=rule)
    axes.set(yscale="log", ylabel="times as fast as the fastest peer", xlabel="parameters")
    axes.set_xticks(range(len(models)), models)
    axes.set_yticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    axes.minorticks_off()
    axes.axhline(1, color="black", linewidth=1)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    (HERE / "rules.md").write_text(rules_page(), encoding="utf-8")
    draw_speed(HERE / "speed.png")
    with np.errstate(all="ignore"):
        draw_comparison(HERE / "comparison.png")
