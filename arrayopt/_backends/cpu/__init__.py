"""The CPU back end: passes compiled by llvmlite, and run on several threads."""
