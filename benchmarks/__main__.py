"""Print the project's performance tables, as Markdown."""

import argparse
import importlib

from .timing import describe_machine

SECTIONS = [
    "steps",
    "interfaces",
    "scaling",
    "options",
    "catalogue",
    "yellowfin",
    "training",
    "minimize",
    "estimators",
    "sparse",
    "startup",
    "endurance",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (the default), or gpu"
)
sections = parser.parse_args().sections or SECTIONS
if unknown := set(sections) - {*SECTIONS, "gpu"}:
    parser.error(f"unknown section {min(unknown)!r}")

print(describe_machine())
for name in sections:
    section = importlib.import_module(f".{name}", __package__)
    print(f"\n## {name}\n\n{section.__doc__}\n")
    section.main()
