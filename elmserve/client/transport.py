"""Sends one request, and again while that is safe and may help."""

import random
import time
from collections.abc import Mapping
from typing import Any

import httpx
import msgspec

from elmserve.client.results import ElmserveError

NOT_CARRIED_OUT = (429, 503)
OUTCOME_UNKNOWN = (502, 504)
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 30.0


class Refusal(msgspec.Struct):
    error: str
    item: int | None = None


class Transport:
    def __init__(self, url: str, api_key: str | None, timeout: float, retries: int) -> None:
        if not url.startswith(("http://", "https://")):
            raise ElmserveError(f"The address must start with http:// or https://, not {url!r}.")
        self._retries = retries
        self._http = httpx.Client(
            base_url=url,
            headers={b"Authorization": f"Bearer {api_key.strip()}".encode()} if api_key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            # Loading the certificate store takes longer than a prediction, and plain HTTP, with
            # no redirect followed, never uses it.
            verify=url.startswith("https://"),
        )

    def close(self) -> None:
        self._http.close()

    def send(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        query: Mapping[str, Any] | None = None,
        key: str | None = None,
        repeatable: bool = True,
    ) -> bytes:
        """Unless `repeatable`, it is sent again only when it surely was not carried out."""
        headers = {"Content-Type": "application/json"} if body else {}
        if key:
            headers["Idempotency-Key"] = key
        params = {name: value for name, value in (query or {}).items() if value is not None}
        for attempt in range(self._retries + 1):
            pause = FIRST_PAUSE * 2**attempt
            try:
                reply = self._http.request(
                    method, path, content=body, params=params, headers=headers
                )
            except httpx.TransportError as cause:
                error = self._no_answer(cause)
                again = repeatable or isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
            else:
                if reply.is_success:
                    return reply.content
                error = refusal(reply)
                again = reply.status_code in NOT_CARRIED_OUT or (
                    repeatable and reply.status_code in OUTCOME_UNKNOWN
                )
                if (asked := reply.headers.get("Retry-After", "")).isdecimal():
                    pause = max(pause, int(asked))
            if not again or attempt == self._retries:
                break
            # The jitter keeps callers that were refused together from coming back together.
            time.sleep(min(pause, LONGEST_PAUSE) * random.uniform(1, 1.25))
        raise error

    def _no_answer(self, cause: httpx.TransportError) -> ElmserveError:
        address = self._http.base_url.copy_with(userinfo=b"")
        error = ElmserveError(
            f"No answer from {address} ({str(cause) or type(cause).__name__}): "
            "check the address, and that elmserve is running there."
        )
        error.__cause__ = cause
        return error


def refusal(reply: httpx.Response) -> ElmserveError:
    try:
        said = msgspec.json.decode(reply.content, type=Refusal)
    except msgspec.DecodeError:
        said = Refusal(
            f"The answer was {reply.status_code} {reply.reason_phrase}, and not from elmserve: "
            "check the address, and any proxy on the way."
        )
    return ElmserveError(said.error, reply.status_code, said.item)
