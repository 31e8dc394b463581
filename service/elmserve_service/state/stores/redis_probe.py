"""Reads one field of a Redis hash from the event loop, and gives up soon if Redis hangs."""

import asyncio
from typing import Any

import redis
from redis.asyncio.connection import AbstractConnection, ConnectionPool

from elmserve_service.state.stores.redis_failover import ROLE_TEST, RoleGuard

# Half a second in all. Waiting in slices keeps a stall of our own loop from counting as Redis's.
WAIT_SLICES = (0.1,) * 5


class RedisProbe:
    def __init__(self, url: str, guard: RoleGuard, **options: Any) -> None:
        self._guard = guard
        self._pool = ConnectionPool.from_url(url, **options)
        self._idle: list[AbstractConnection] = []
        self._overdue: set[asyncio.Task[bytes | None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None

    async def read(self, key: str, field: str) -> bytes | None:
        """None if Redis does not answer; empty if the field is not set.

        While a question is overdue, no other is asked and no one waits. It stays open, so the
        moment that Redis answers again, so does this.
        """
        if self._overdue:
            return None
        self._loop = asyncio.get_running_loop()
        question = self._loop.create_task(self._ask("HGET", key, field))
        for seconds in WAIT_SLICES:
            await asyncio.wait((question,), timeout=seconds)
            if question.done():
                return question.result()
        self._overdue.add(question)
        question.add_done_callback(self._overdue.discard)
        return None

    def close(self) -> None:
        if self._loop and not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._disconnect(), self._loop)

    async def _ask(self, *command: str) -> bytes | None:
        # Bare connections cost a third of what the client's pool and retry layers do.
        connection = self._idle.pop() if self._idle else self._pool.make_connection()
        try:
            while True:
                reused = connection.is_connected
                try:
                    return await self._exchange(connection, command) or b""
                except redis.TimeoutError:
                    await connection.disconnect(nowait=True)
                except redis.RedisError, OSError:
                    await connection.disconnect(nowait=True)
                    # An old connection may only have outlived a restart or a failover.
                    if not reused:
                        return None
        finally:
            self._idle.append(connection)

    async def _exchange(self, connection: AbstractConnection, command: tuple[str, ...]) -> Any:
        await connection.send_packed_command(connection.pack_commands([ROLE_TEST, command]))
        try:
            role_test = await connection.read_response()
        except redis.ResponseError as error:
            role_test = error
        self._guard.check(role_test)
        return await connection.read_response()

    async def _disconnect(self) -> None:
        for question in self._overdue:
            question.cancel()
        while self._idle:
            connection = self._idle.pop()
            await connection.disconnect(nowait=True)
