"""Least squares with the samples spread over ranks: mpiexec -n 2 python mpi_data_parallel.py"""

import numpy as np
from mpi4py import MPI

import arrayopt as ao

comm = MPI.COMM_WORLD
X = np.random.default_rng(comm.rank).normal(size=(100, 3))  # each rank has its own samples
y = X @ [1, -2, 3]

w = np.zeros(3)  # and the same start
opt = ao.Optimizer(ao.YellowFin(), comm=comm, parallel="data")
for _ in range(500):
    opt.step(w, X.T @ (X @ w - y) / len(y))
if comm.rank == 0:
    print(w.round(3).tolist())
