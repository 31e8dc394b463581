"""deploy/nginx.conf in a real nginx, before two replicas on one Redis."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from elmserve import Client
from tests.cnn import photo
from tests.processes import PATIENCE, Process, Server
from tests.product.helpers import ROOT, photos, program


class Proxy(Process):
    def __init__(self, folder, replicas):
        super().__init__(folder)
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        config = (ROOT / "deploy" / "nginx.conf").read_text()
        # Only the addresses differ from a container's. As root, nginx would change its user.
        changes = {
            r"resolver .*\n.*resolve;": " ".join(f"server 127.0.0.1:{r.port};" for r in replicas),
            "listen 8080": f"listen 127.0.0.1:{self.port}",
            "/tmp/": f"{self.folder}/",
            "worker_processes auto": "master_process off; daemon off",
        }
        for pattern, replacement in changes.items():
            config, found = re.subn(pattern, replacement, config)
            assert found
        (self.folder / "nginx.conf").write_text(config)
        self.command = [program("nginx"), "-e", "stderr", "-c", self.folder / "nginx.conf"]

    def answers(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health/ready").is_success


@pytest.fixture
def cluster(bundle, redis_server, tmp_path):
    program("nginx")
    replicas = [Server(bundle, tmp_path / name, redis_server.url).launch() for name in "ab"]
    with replicas[0], replicas[1], Proxy(tmp_path / "nginx", replicas) as proxy:
        yield proxy, replicas
        proxy.http.close()


def test_replicas_behind_nginx_act_as_one_server_while_they_fail(cluster):
    proxy, replicas = cluster
    images, labels = photos(20)

    def teach_then_predict(image, label):
        taught = client.partial_fit(image, label)
        assert client.predict(image)[0].version >= taught.version

    with Client(proxy.url) as client, ThreadPoolExecutor(4) as pool:
        list(pool.map(teach_then_predict, images[::2], labels[::2]))
        for replica in replicas:
            assert '"path": "/partial-fit"' in replica.log

        calls = pool.map(teach_then_predict, images[1::2], labels[1::2])
        next(calls)
        replicas[0].kill()
        list(calls)
        assert client.model().counts == {"rose": 20, "tulip": 20}

        # Larger than nginx takes by default, and a name that must reach the replica still encoded.
        client.partial_fit(photo(2, 0) + bytes(3 << 20), "a/../b")
        client.delete_class("a/../b")

    for origin, status in [(proxy.url, 200), ("http://other.example", 403)]:
        reply = proxy.http.post("/predict", content=images[0], headers={"Origin": origin})
        assert reply.status_code == status

    replicas[1].kill()
    for method, path in [("POST", "/predict"), ("DELETE", "/classes/rose")]:
        reply = proxy.http.request(method, path, content=images[0])
        assert (reply.status_code, reply.headers["Retry-After"]) == (502, "1")
        assert reply.json()["error"].startswith("No replica answered")
