"""The state of a run, and editing it."""

from .state import State

__all__ = ["State"]
