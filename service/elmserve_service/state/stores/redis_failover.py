"""Keeps a former primary's answers out.

After a failover, open connections still lead to the former primary, and new ones to its successor.
The former goes on answering reads, and what it lacks would pass for lost or damaged data.
"""

from typing import Any

import redis

ABSENT_KEY = "elmserve:{probe}:absent"
# Goes ahead of each command, in the same round trip. It changes nothing and needs no memory, so
# a full Redis takes it, and a replica does not.
ROLE_TEST = ("DEL", ABSENT_KEY)


def demoted(error: object) -> bool:
    return isinstance(error, redis.ReadOnlyError | redis.exceptions.MasterDownError) or (
        isinstance(error, redis.ResponseError)
        and any(word in str(error) for word in ("READONLY", "UNBLOCKED"))
    )


class RoleGuard:
    """A replica may be read, as for a backup, until the same address has led to a primary."""

    def __init__(self) -> None:
        self._met_primary = False

    def check(self, role_test: int | redis.ResponseError) -> None:
        if isinstance(role_test, int):
            self._met_primary = True
        elif self._met_primary and demoted(role_test):
            raise role_test


class GuardedClient(redis.Redis):
    def __init__(self, url: str, guard: RoleGuard, **options: Any) -> None:
        super().__init__(connection_pool=redis.ConnectionPool.from_url(url, **options))
        self.auto_close_connection_pool = True
        self._guard = guard

    def execute_command(self, *command: Any, **options: Any) -> Any:
        with self.pipeline(transaction=False) as pipeline:
            pipeline.execute_command(*ROLE_TEST)
            pipeline.execute_command(*command, **options)
            role_test, reply = pipeline.execute(raise_on_error=False)
        self._guard.check(role_test)
        if isinstance(reply, redis.ResponseError):
            raise reply
        return reply
