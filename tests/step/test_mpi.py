"""Real runs under mpiexec. Each rank runs the checks in a folder's mpi_checks.py."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import arrayopt as ao

from ..cuda_emulation import skip

ROOT = Path(__file__).parents[2]


def mpiexec(ranks, *arguments):
    program = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if not (program and importlib.util.find_spec("mpi4py")):
        skip("needs mpi4py and mpiexec")
    # With -m mpi4py, a failed assertion on one rank ends them all.
    command = [program, "-n", str(ranks), sys.executable, "-m", "mpi4py", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.thorough
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("folder", ["step", "driver"])
def test_ranks_equal_one_process(ranks, folder, tmp_path):
    assert mpiexec(ranks, "-m", f"tests.{folder}.mpi_checks", tmp_path).count("finished") == ranks


def test_the_example():
    assert mpiexec(2, "docs/examples/mpi_data_parallel.py").strip() == "[1.0, -2.0, 3.0]"


def test_comm_and_parallel_go_together():
    with pytest.raises(TypeError, match="needs comm="):
        ao.Optimizer(ao.SGD(), parallel="data")
    with pytest.raises(ValueError, match="parallel=None"):
        ao.Optimizer(ao.SGD(), comm=object())
