"""The loop around `Optimizer`: minimize, batches, callbacks, diagnostics and SciPy's protocol."""
