"""Shares the cores between learning's linear algebra and predictions."""

import math
from time import monotonic

from threadpoolctl import ThreadpoolController

QUIET_SECONDS = 1.0


class BlasThreads:
    """Half the threads while predictions are being asked for; all of them when only writes are."""

    def __init__(self, threads: int) -> None:
        self._blas = ThreadpoolController().select(user_api="blas")
        self._all, self._half = threads, max(1, threads // 2)
        self._current = 0
        self._last_prediction = -math.inf
        self._use(self._half)

    def predicting(self) -> None:
        self._last_prediction = monotonic()
        self._use(self._half)

    def writing(self) -> None:
        if monotonic() - self._last_prediction > QUIET_SECONDS:
            self._use(self._all)

    def _use(self, threads: int) -> None:
        if threads != self._current:
            self._current = threads
            self._blas.limit(limits=threads)
