"""Policies: their fields and ranges, their groups, and what a rule may call."""
