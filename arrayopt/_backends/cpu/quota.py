"""The CPU quota of this process's Linux control groups, which is how a container limits it."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path


@functools.cache
def cpu_quota(root: str = "/") -> int | None:
    """The tightest one, rounded up to whole processors."""
    quotas = []
    for directory, names in _groups(Path(root)):
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            words = b" ".join((directory / name).read_bytes() for name in names).split()
            allowed, period = map(int, words)
            if allowed > 0:
                quotas.append(math.ceil(allowed / period))
    return min(quotas, default=None)


def _groups(root: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Each group and its ancestors, with the files that hold a quota and its period.

    A container may see its own group at the top, though /proc gives it the host's path.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text("utf-8", "surrogateescape").splitlines()
    except OSError:  # this is not Linux
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / each, names
