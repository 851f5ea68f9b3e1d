"""Steers GNU OpenMP, which runs ggml's threads on Linux, while a library is in the middle of a call."""

import ctypes
import re
from pathlib import Path
from typing import Final

NO_LIMIT: Final = 0xFFFFFFFF
_PAUSE_SOFT: Final = 1
_MAPS: Final = Path("/proc/self/maps")
# A wheel brings its own copy, under a name with a hash.
_LIBRARY: Final = re.compile(r" (/.*/libgomp[^/\s]*)$", re.MULTILINE)


class OpenMp:
    """The copies of libgomp that are loaded now. With none, the methods do nothing."""

    def __init__(self) -> None:
        maps = _MAPS.read_text(errors="surrogateescape") if _MAPS.exists() else ""
        libraries = map(ctypes.CDLL, set(_LIBRARY.findall(maps)))
        self.libraries = [each for each in libraries if hasattr(each, "omp_pause_resource_all")]

    def limit(self, threads: int) -> None:
        """Cap the teams that the calling thread starts. ggml shares its work among the threads it gets."""
        for library in self.libraries:
            # What `#pragma omp teams thread_limit(n)` sets.
            library.GOMP_teams(0, ctypes.c_uint(threads))

    def stop_spinning(self, cores: int) -> None:
        """Make every thread of the process sleep at barriers, even in a step that has begun.

        libgomp reads GOMP_SPINCOUNT only once, but it hardly spins while it has more threads than there are
        cores. So this starts a team that large, whose threads then sleep in the calling thread's pool.
        """
        for library in self.libraries:
            library.GOMP_parallel(library.omp_get_thread_num, None, cores + 1, 0)

    def resume_spinning(self) -> None:
        """End that pool. Only the thread that called `stop_spinning` can."""
        for library in self.libraries:
            library.omp_pause_resource_all(_PAUSE_SOFT)
