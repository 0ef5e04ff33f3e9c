"""Methods that call the function themselves, to search for each step: L-BFGS and FISTA."""
