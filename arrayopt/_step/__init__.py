"""One step: check the arrays, plan, run the recorded program, and commit."""
