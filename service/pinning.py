"""Gives each of a pool's threads a core of its own.

Threads that wake each other, as they do over the GIL, get put on one core while another idles.
"""

import os
import threading
from contextlib import suppress


class Pinning:
    def __init__(self, threads: int) -> None:
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        # Among more cores than ours, we cannot know which ones others are using.
        self._cores = cores if len(cores) == threads > 1 else set()
        self._unclaimed = list(self._cores)
        self._thread = threading.local()

    def set(self, pinned: bool) -> None:
        """For the calling thread."""
        own = self._thread
        if self._cores and pinned != getattr(own, "pinned", False):
            own.pinned = pinned
            if not hasattr(own, "core"):
                own.core = self._unclaimed.pop()
            with suppress(OSError):  # A sandbox may forbid it.
                os.sched_setaffinity(0, [own.core] if pinned else self._cores)
