"""The express lane gives what the ordinary path would, and leaves it whatever is unusual."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from functools import partial

import numpy as np
import pytest
import uvicorn
import uvloop

from elmserve_service.http.wire.express import Express
from elmserve_service.http.wire.express_connection import ExpressConnection
from tests.processes import PATIENCE
from tests.service.helpers import metric, ok, serving

ROW = b'{"logits": [[0, 9, 1]]}'


def request(body=ROW, *headers, target="/rectify"):
    lines = [f"POST {target} HTTP/1.1", "host: localhost", f"content-length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


class Caller:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def send(self, *packets):
        for packet in packets:
            self.writer.write(packet)
            await asyncio.sleep(0.02)

    async def reply(self):
        status, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        self.headers = dict(line.split(": ", 1) for line in lines)
        body = await self.reader.readexactly(int(self.headers["content-length"]))
        return int(status.split()[1]), json.loads(body)

    async def ask(self, *packets):
        await self.send(*packets)
        return await self.reply()


class Lane:
    """uvicorn on the test's own event loop. `ordinary` counts the requests that reach ASGI."""

    def __init__(self, gateway, **options):
        self.gateway, self.ordinary, self.callers = gateway, 0, []
        http = partial(ExpressConnection, Express(gateway))
        self.server = uvicorn.Server(
            uvicorn.Config(self, http=http, ws="none", lifespan="off", log_config=None, **options)
        )

    async def __call__(self, scope, receive, send):
        self.ordinary += 1
        await self.gateway(scope, receive, send)

    async def connect(self):
        self.callers.append(Caller(*await asyncio.open_connection(*self.address)))
        return self.callers[-1]

    @asynccontextmanager
    async def running(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.address = listener.getsockname()
        serving = asyncio.create_task(self.server.serve([listener]))
        try:
            async with asyncio.timeout(PATIENCE):
                yield
        finally:
            for caller in self.callers:
                caller.writer.close()
            self.server.should_exit = True
            await serving


def run(client, scenario, **options):
    async def main():
        lane = Lane(client.app, **options)
        async with lane.running():
            await scenario(lane)

    uvloop.run(main())


def rounded(content):
    return json.loads(
        json.dumps(content), parse_float=lambda text: pytest.approx(float(text), 1e-4)
    )


def test_each_caller_in_a_batch_gets_what_the_ordinary_path_gives(taught):
    rng = np.random.default_rng(0)
    cases = [
        *(("/rectify", {"logits": rng.normal(0, 3, (n, 3)).tolist()}) for n in (1, 3, 1, 16, 2)),
        ("/rectify", {"logits": [2, 1, 0]}),
        ("/rectify?top_k=2", {"logits": [[0, 1, 2]]}),
        ("/rectify", {"probabilities": [[0.1, 0.7, 0.2]]}),
        ("/rectify", {"logits": [[0.1, 0.7, 0.2]]}),
        ("/rectify", {"logits": [[0.1, 0.7, 0.2], [3, -1, 0]]}),
        ("/rectify", {"logits": [[1, -3.4028235e38, 0]]}),
    ]
    expected = [(200, rounded(ok(taught.post(path, json=body)))) for path, body in cases]
    counts = partial(metric, taught, route="/rectify")
    before = counts("requests_total", status="200"), counts("request_seconds_count")

    async def scenario(lane):
        callers = [await lane.connect() for _ in cases]
        for _ in range(2):
            for caller, (path, body) in zip(callers, cases, strict=True):
                caller.writer.write(request(json.dumps(body).encode(), target=path))
            assert [await caller.reply() for caller in callers] == expected
        assert len({caller.headers["x-request-id"] for caller in callers}) == len(cases)
        assert lane.ordinary == 0

    run(taught, scenario)
    after = counts("requests_total", status="200"), counts("request_seconds_count")
    assert np.subtract(after, before).tolist() == [2 * len(cases)] * 2


def test_what_it_cannot_answer_gets_the_ordinary_reply_and_fails_no_other(taught):
    bodies = [
        *(b'{"logits": [[1, 2, %b]]}' % v for v in b'true false null "3" [] 1e39 NaN'.split()),
        *(b'{"logits": %b}' % v for v in b'[] [[]] [1,2] [[1,2,3],4] [1,[2],3] "abc" {} 3'.split()),
        b'{"logits": [1, 2, 3], "more": 1}',
        b'{"scores": [0.1, 0.2, 0.7]}',
        b'{"probabilities": [1, 2, 3]}',
        b'\xef\xbb\xbf{"logits": [1, 2, 3]}',
        b'{"logits": [1, 2, 3], "probabilities": null}',
        json.dumps({"logits": [[1, 2, 3]] * 17}).encode(),
        b"[1, 2, 3]",
        b"{",
    ]
    usual = rounded(ok(taught.post("/rectify", content=ROW)))
    expected = [taught.post("/rectify", content=body) for body in bodies]

    async def scenario(lane):
        odd, plain = await lane.connect(), await lane.connect()
        for body, reply in zip(bodies, expected, strict=True):
            odd.writer.write(request(body))
            assert await plain.ask(request()) == (200, usual)
            assert await odd.reply() == (reply.status_code, rounded(reply.json()))

    run(taught, scenario)


def test_it_keeps_the_guards(bundle, tmp_path):
    async def with_a_key(lane):
        caller = await lane.connect()
        assert (await caller.ask(request(ROW, "authorization: Bearer reads")))[0] == 200
        assert lane.ordinary == 0
        for headers in ([], ["authorization: Bearer wrong"]):
            assert (await caller.ask(request(ROW, *headers)))[0] == 401

    async def without_a_key(lane):
        for packet, status in (
            (request(ROW, "origin: http://site.example"), 403),
            (request(target="/rectify?top_k=0"), 422),
            (request(target="/rectify2"), 404),
            (request(ROW, "content-encoding: gzip"), 400),
            (request(ROW, "content-length: 2"), 400),
            (request(ROW, "host: localhost"), 400),
            (request().replace(b"host: localhost\r\n", b""), 400),
            (request(ROW, "transfer-encoding: chunked"), 400),
        ):
            assert (await (await lane.connect()).ask(packet))[0] == status

    with serving(bundle, tmp_path, api_key="writes", predict_key="reads") as client:
        run(client, with_a_key)
    with serving(bundle, tmp_path) as client:
        run(client, without_a_key)


def test_a_request_may_be_cut_anywhere(taught):
    whole = request(ROW, "X-Request-ID: mine")
    expected = 200, rounded(ok(taught.post("/rectify", content=ROW)))

    async def scenario(lane):
        caller = await lane.connect()
        assert await caller.ask(whole[: -len(ROW)], ROW) == expected
        assert (lane.ordinary, caller.headers["x-request-id"]) == (0, "mine")
        for cut in range(1, len(whole), 7):
            assert await caller.ask(whole[:cut], whole[cut:]) == expected
        assert await caller.ask(whole[: -len(ROW)], ROW[:5], ROW[5:]) == expected

    run(taught, scenario)


def test_a_body_is_never_taken_for_a_request(taught):
    inner = request()
    outer = request(inner, target="/predict")[: -len(inner)]

    async def scenario(lane):
        caller = await lane.connect()
        assert (await caller.ask(outer, inner))[0] == 422
        # Refused at its head, so its body arrives after the reply.
        refused = outer.replace(b"localhost", b"site.example")
        assert (await caller.ask(refused, inner))[0] == 403
        assert (await caller.ask(request(b"{")))[0] == 400

    run(taught, scenario)


def test_pipelined_requests_are_answered_once_and_in_order(taught, monkeypatch):
    learner, release = taught.app.engine.models.learner, asyncio.Event()
    current = learner.current

    async def held_up():
        await release.wait()
        return await current()

    monkeypatch.setattr(learner, "current", held_up)
    packets = [request(json.dumps({"logits": row.tolist()}).encode()) for row in 9 * np.eye(3)]

    async def scenario(lane):
        caller = await lane.connect()
        await caller.send(*packets)
        release.set()
        await caller.send(b"".join(packets))
        replies = [await caller.reply() for _ in range(6)]
        assert [body["predictions"][0]["original_label"] for _, body in replies] == [*"abcabc"]
        assert (await caller.ask(request(b"{")))[0] == 400

    run(taught, scenario)


def test_it_sees_each_write_at_once(client):
    lesson = json.dumps({"logits": [[3, 0, 0]], "labels": ["a"], "classes": [*"abc"]}).encode()

    async def scenario(lane):
        caller = await lane.connect()
        for version in (1, 2):
            await caller.ask(request(lesson, target="/partial-fit"))
            _, reply = await caller.ask(request())
            assert (reply["version"], reply["predictions"][0]["label"]) == (version, "b")
        assert lane.ordinary == 2

    run(client, scenario)


def test_a_connection_closes_when_idle_or_asked_to(taught):
    async def scenario(lane):
        caller = await lane.connect()
        for _ in range(12):
            assert (await caller.ask(request()))[0] == 200
            await asyncio.sleep(0.1)
        assert await caller.reader.read() == b""
        caller = await lane.connect()
        assert (await caller.ask(request(ROW, "connection: close")))[0] == 200
        assert caller.headers["connection"] == "close"

    run(taught, scenario, timeout_keep_alive=1)


@pytest.mark.parametrize("drain_seconds", [0, 1])
def test_a_shutdown_finishes_the_request_in_the_lane(taught, drain_seconds):
    async def scenario(lane):
        caller = await lane.connect()
        await caller.ask(request())
        await caller.send(request()[: -len(ROW)])
        lane.server.should_exit = True
        while not lane.ordinary:
            await asyncio.sleep(0.02)
        assert (await caller.ask(ROW))[0] == 200
        assert caller.headers["connection"] == "close"

    run(taught, scenario, timeout_lame_duck=drain_seconds)
