"""The shared database: one Redis for any number of replicas."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from elmserve_models.errors import UserError
from elmserve_service.state.errors import StoreUnavailableError, StoreUnwritableError
from elmserve_service.state.stores import redis_store
from elmserve_service.state.stores.protocol import Known
from elmserve_service.state.stores.redis_failover import (
    ABSENT_KEY,
    GuardedClient,
    RoleGuard,
    demoted,
)
from elmserve_service.state.stores.redis_probe import RedisProbe
from elmserve_service.state.stores.redis_store import RedisStore

TIMEOUT = 2.0
BULK_TIMEOUT = 30.0  # For a large write, which takes Redis a while to flush.


class Clients(NamedTuple):
    usual: redis.Redis
    bulk: redis.Redis
    probe: RedisProbe

    @classmethod
    def of(cls, url: str, guard: RoleGuard) -> Self:
        probe = RedisProbe(url, guard, protocol=2, socket_timeout=TIMEOUT)
        return cls(_connect(url, guard, TIMEOUT), _connect(url, guard, BULK_TIMEOUT), probe)


class RedisDatabase:
    def __init__(self, url: str) -> None:
        self.name = _without_secrets(url)
        self._url, self._guard = url, RoleGuard()
        self._clients = Clients.of(url, self._guard)
        self._hung = False
        self._renewals: dict[str, Callable[[], object]] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def store(self, state_id: str) -> RedisStore:
        return RedisStore(self.name, state_id, self.call, self._peek, self._renewals)

    def bundles(self) -> dict[str, Known]:
        keys = self.call(lambda client: list(client.scan_iter("elmserve:{*}:state", 1000)))
        ids = (key.decode().removeprefix("elmserve:{").removesuffix("}:state") for key in keys)
        return {
            name: known for name in ids if "." not in name and (known := self.store(name).known())
        }

    def warnings(self) -> list[str]:
        return self.call(_warnings)

    def check_writable(self) -> None:
        # Redis vets it as a write, and then writes nothing, since there is no such key.
        self.call(lambda client: client.set(ABSENT_KEY, "", xx=True))

    def settle(self) -> None:
        """Nothing to do: Redis looks after its own files."""

    def close(self) -> None:
        self._closed.set()
        for client in self._clients:
            client.close()

    def call[T](self, command: Callable[[redis.Redis], T], bulk: bool = False) -> T:
        """After one time-out, everything fails at once until Redis is heard from again."""
        try:
            if self._hung:
                raise redis.TimeoutError("it does not answer")
            try:
                return command(self._clients.bulk if bulk else self._clients.usual)
            except redis.ResponseError as error:
                if not demoted(error):
                    raise
                # After a failover, every open connection still leads to the former primary.
                stale, self._clients = self._clients, Clients.of(self._url, self._guard)
                stale.probe.close()
                return command(self._clients.bulk if bulk else self._clients.usual)
        except redis.RedisError as error:
            self._hung = isinstance(error, redis.TimeoutError)
            kind = (
                StoreUnwritableError
                if isinstance(error, redis.ResponseError)
                else StoreUnavailableError
            )
            raise kind(f"Redis at {self.name} {_diagnosis(error)}.") from None

    async def _peek(self, key: str) -> bytes | None:
        if (reply := await self._clients.probe.read(key, "tip")) is not None:
            self._hung = False
        return reply

    def _beat(self) -> None:
        """Renews the leases, and listens for the return of a Redis that hung."""
        while not self._closed.wait(redis_store.LEASE_MS / 1000 / 10):
            # Closing the client under a waiting command raises errors of any kind.
            with suppress(Exception):
                if self._hung:
                    try:
                        self._clients.usual.ping()
                        self._hung = False
                    except redis.RedisError as error:
                        self._hung = isinstance(error, redis.TimeoutError)
                for renew in list(self._renewals.values()):
                    renew()


def _warnings(client: redis.Redis) -> list[str]:
    found = []
    # Hosted Redis services often forbid these commands.
    with suppress(redis.ResponseError):
        info = client.info()
        if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            found.append(
                f"Redis has the eviction policy {policy}, so it may drop what was taught "
                "when memory runs short: set maxmemory-policy noeviction."
            )
        if not info.get("aof_enabled"):
            found.append(
                "Redis runs without append-only persistence, so a restart loses what was "
                "taught: set appendonly yes and appendfsync always."
            )
        elif client.config_get("appendfsync").get("appendfsync", "always") != "always":
            found.append(
                "Redis does not flush every write, so a crash can lose the latest updates: "
                "set appendfsync always."
            )
    return found


def _diagnosis(error: redis.RedisError) -> str:
    if isinstance(error, redis.AuthenticationError):
        return "refused the login: check the user and password in the store URL"
    if isinstance(error, redis.OutOfMemoryError):
        return "is out of memory: raise its maxmemory, then try again"
    if demoted(error):
        return "is a read-only replica: point the address at the primary, then try again"
    cause = str(error).rstrip(".")
    if isinstance(error, redis.ConnectionError | redis.TimeoutError):
        return f"cannot be reached ({cause}): check that it is running, then try again"
    return f"refused a command ({cause}): see its log, then try again"


def _connect(url: str, guard: RoleGuard, timeout: float) -> redis.Redis:
    # One repeat gets past a connection that a restart broke. Every command here is safe to repeat.
    retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
    return GuardedClient(
        url, guard, protocol=2, socket_timeout=timeout, socket_connect_timeout=TIMEOUT, retry=retry
    )


def _without_secrets(url: str) -> str:
    with suppress(ValueError, TypeError):  # Their messages can quote a part of the password.
        parts = urlsplit(url)
        redis.ConnectionPool.from_url(url).make_connection()
        if parts.hostname and "@" not in parts.path + parts.query + parts.fragment:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    raise UserError(
        "The Redis URL is malformed: write it as redis://:PASSWORD@HOST:PORT/DB, "
        "and percent-encode any of / ? # @ [ ] in the password."
    )
