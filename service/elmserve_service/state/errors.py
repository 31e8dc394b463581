"""What can go wrong between a replica and its store."""

from elmserve_models.errors import ConflictError, UserError


class BackboneChangedError(ConflictError):
    """Vectors come from a CNN that the model no longer uses."""


class GoneError(UserError):
    status = 410


class StoreUnavailableError(UserError):
    """The store cannot take a write now. Predictions go on from the last known state."""

    status = 503


class StoreUnwritableError(StoreUnavailableError):
    """It can be reached, but is full or read-only."""


class LockTimeoutError(StoreUnavailableError):
    pass


class MissingBlobError(StoreUnavailableError):
    """An example's data is gone: it has just been erased, or else the store is damaged."""


class HaltError(StoreUnavailableError):
    """The store answers, but building on what it holds would lose data. A person must decide."""


class HistoryLostError(HaltError):
    """The store no longer holds everything that it acknowledged."""


class UnreadableStateError(HaltError):
    """Stored state is damaged, or was written by a newer release."""


class FencedError(Exception):
    """A commit was turned down, because the lock or the log had moved on. Plan it again."""
