"""How much memory this process may still take."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# For control groups of version 2 and 1: the folder, the limit, the use, and the part of that which can be reclaimed.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def get_available_bytes(root: Path = Path("/")) -> int:
    """Return the machine's free memory, or what a container's or a job's cap leaves if that is less."""
    return min([psutil.virtual_memory().available, *_get_bytes_below_caps(root)])


def _get_bytes_below_caps(root: Path) -> Iterator[int]:
    """Docker, Kubernetes and SLURM all cap memory through the process's control group or one above it."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit, use, reclaimable = _CGROUP_FILES[controller]
        for path in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / mount / path.relative_to("/")
            with suppress(OSError, ValueError):  # the group is not visible from here, or its limit is "max"
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                used = int((folder / use).read_text()) - int(statistics.get(reclaimable, 0))
                yield int((folder / limit).read_text()) - used
