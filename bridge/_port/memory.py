"""Whether a model's weights can be ported in this process's memory."""

from __future__ import annotations

import os
import pathlib
import re
import sys
from collections.abc import Iterator

# A port holds both models, and working copies of their weights.
_COPIES = 4
# For versions 2 and 1 of cgroups: the folder, and the names of the limit, the use and the cache.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def fits(number_of_bytes: int) -> bool:
    """Whether weights of this size leave room for a port. True if the system does not say."""
    return all(_COPIES * number_of_bytes <= room for room in rooms())


def rooms(root: pathlib.Path = pathlib.Path("/")) -> Iterator[int]:
    """The bytes that are left under each limit on this process. `root` holds `proc` and `sys`."""
    if (available := _number(root / "proc/meminfo", "MemAvailable:")) is not None:
        yield available * 1024
    elif "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield from _cgroup_rooms(root)
    if sys.platform != "win32":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            yield limit - (_number(root / "proc/self/status", "VmSize:") or 0) * 1024


def _cgroup_rooms(root: pathlib.Path) -> Iterator[int]:
    for controllers, path in re.findall(r"(?m)^\d+:(.*?):/(.*)", _text(root / "proc/self/cgroup")):
        for controller in _CGROUPS.keys() & controllers.split(","):
            top, limit_file, use_file, cache_key = _CGROUPS[controller]
            for group in (pathlib.Path(path), *pathlib.Path(path).parents):  # Each may set a limit.
                folder = root / "sys/fs/cgroup" / top / group
                if (limit := _number(folder / limit_file)) is not None:
                    cache = _number(folder / "memory.stat", f"{cache_key} ") or 0
                    yield limit - (_number(folder / use_file) or 0) + cache


def _text(file: pathlib.Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""


def _number(file: pathlib.Path, key: str = "") -> int | None:
    found = re.search(rf"(?m)^{key}\s*(\d+)", _text(file))
    return int(found[1]) if found else None
