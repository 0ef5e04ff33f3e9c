"""Print the project's performance tables, as Markdown."""

import argparse
import subprocess
import sys

from .timing import describe_machine

SECTIONS = [
    "tuning",
    "soap",
    "steps",
    "interfaces",
    "models",
    "scaling",
    "options",
    "narrow_state",
    "catalogue",
    "yellowfin",
    "training",
    "minimize",
    "solvers",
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

RUN = """from benchmarks.{0} import __doc__, main
print("\\n## {0}\\n\\n" + __doc__ + "\\n")
main()"""

print(describe_machine(), flush=True)
for name in sections:  # each in a new process, free of the others' threads and memory
    subprocess.run([sys.executable, "-c", RUN.format(name)], check=True)
