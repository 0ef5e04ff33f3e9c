"""Write rules.md from the policies, and draw the plots of the other pages."""

import contextlib
import dataclasses
import inspect
import re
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


def tables(page, first_titles):
    """The titles and the rows of each table of a page that begins with these titles."""
    for block in (HERE / page).read_text(encoding="utf-8").split("\n\n"):
        if block.startswith(first_titles):
            titles, _, *rows = (line[2:-2].split(" | ") for line in block.splitlines())
            yield titles, rows


def draw_comparison(file):
    """From the held-out problems of choosing.md."""
    titles, rows = next(tables("choosing.md", "| problem | steps"))
    problems, shares = [row for row in rows if row[1]], np.linspace(0, 1, 41)
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, colours = figure.subplots(), {}
    for column, title in enumerate(titles[2:], 2):
        spent = [int(row[column]) / int(row[1]) for row in problems if row[column]]
        reached = np.searchsorted(np.sort(spent), shares + 1e-9)
        colour = colours.setdefault(title.rstrip("*"), f"C{len(colours)}")
        style = "--" if title.endswith("*") else "-"
        axes.step(shares, reached, style, where="post", color=colour, label=title)
    axes.set(xlabel="share of the steps spent", ylabel=f"targets reached, of {len(problems)}")
    figure.legend(loc="outside right center", frameon=False, title="* with a tuned rate")
    figure.savefig(file, dpi=100)


def draw_deconvolution(file):
    """From the example of constraints.md."""
    found = runpy.run_path(str(HERE / "examples/deconvolution.py"))
    channels, truth, x = found["channels"], found["truth"], found["result"].x
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    above, below = figure.subplots(2, sharex=True, sharey=True)
    above.plot(channels, found["data"], ".", color="0.45", markersize=5, label="data")
    above.plot(channels, found["blur"] @ x, color="C0", label="result, blurred again")
    above.set_title("Seven lines, blurred and with noise", loc="left")
    ring = {"markerfacecolor": "none", "markeredgewidth": 1.5, "markersize": 8}
    below.plot(channels[truth > 0], truth[truth > 0], "o", color="C1", label="truth", **ring)
    below.bar(channels, x, 1, color="C0", label="result")
    below.axhline(0, color="C0", linewidth=1)
    below.set_title(f"Deconvolved: {np.sum(x == 0)} of {x.size} channels are exactly 0", loc="left")
    below.set(xlabel="channel", xlim=(0, x.size))
    for axes in (above, below):
        axes.set(ylabel="intensity", yticks=[0, 0.5, 1], ylim=(-0.1, 1.3))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="upper right", frameon=False, ncols=2, borderaxespad=0)
    figure.savefig(file, dpi=100)


def run_page(page, folder):
    """Run a page's examples in order. They save their plots in `folder`."""
    code = "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )
    with contextlib.chdir(folder):
        exec(compile(code, str(page), "exec"), {"__name__": "page"})


if __name__ == "__main__":
    (HERE / "rules.md").write_text(rules_page(), encoding="utf-8")
    draw_comparison(HERE / "comparison.png")
    draw_deconvolution(HERE / "deconvolution.png")
    for tutorial in HERE.glob("tutorials/*.md"):
        run_page(tutorial.resolve(), tutorial.parent)
