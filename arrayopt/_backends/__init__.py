"""Runs passes on the CPU, on a GPU, or with any array library. It knows no rule."""
