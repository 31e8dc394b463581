"""Redis's own FAILOVER, behind one address whose open connections stay where they are."""

import pytest

from elmserve_service.state.errors import StoreUnwritableError
from tests.processes import RedisServer, eventually
from tests.proxy import LossyProxy
from tests.service.state.helpers import teach


class Pair:
    """A primary and its replica. `url` leads to the primary, until it is pointed elsewhere."""

    def __init__(self, old, new, address):
        self.old, self.new, self._address = old, new, address
        self.url = f"redis://127.0.0.1:{address.port}"

    def point_at(self, server):
        self._address.upstream = ("127.0.0.1", server.port)

    def replicate(self):
        def offset(server):
            return server.client.info("replication")["master_repl_offset"]

        written = offset(self.old)
        eventually(lambda: self.new.client.role()[3] == b"connected")
        eventually(lambda: offset(self.new) >= written)

    def fail_over(self):
        """The former primary is left behind, with what it held."""
        self.replicate()
        eventually(lambda: self.old.client.wait(1, 100))
        self.old.client.execute_command("FAILOVER")
        eventually(lambda: self.new.client.role()[0] == b"master")
        eventually(lambda: self.old.client.info()["master_failover_state"] == "no-failover")
        self.point_at(self.new)
        self.new.client.execute_command("ACL", "SETUSER", "default", "-psync", "-sync")
        self.new.client.client_kill_filter(_type="replica")


@pytest.fixture
def pair(redis_server, tmp_path):
    old = redis_server
    old.client.config_set("repl-diskless-sync-delay", 0)
    with (
        RedisServer(tmp_path / "new", "--replicaof", "127.0.0.1", old.port) as new,
        LossyProxy(old.port) as address,
    ):
        yield Pair(old, new, address)


@pytest.mark.parametrize("stale_reads", ["yes", "no"])
def test_writes_recover(start, pair, tmp_path, loop, stale_reads):
    pair.old.client.config_set("replica-serve-stale-data", stale_reads)
    writer, reader = start(pair.url, idle=True), start(pair.url)
    teach(writer, "a", "b")
    loop.current(reader)
    pair.fail_over()

    assert teach(writer, "c").version == 2
    eventually(lambda: reader.store_status == "ok" and loop.current(reader).version == 2)
    assert teach(reader, "d").version == 3
    assert not (tmp_path / "rescue").exists()


def test_connections_to_the_former_primary_give_no_stale_answer(start, pair, loop):
    writer, polling, predicting = (start(pair.url, idle=True) for _ in range(3))
    teach(writer, "a", "b")
    assert loop.current(predicting).version == 1
    pair.fail_over()
    teach(writer, "c")

    assert polling.refresh().version == 2
    assert loop.current(predicting).version == 2


def test_an_address_that_swings_back_is_not_taken_for_lost_updates(start, pair, tmp_path):
    learner = start(pair.url, idle=True)
    teach(learner, "a", "b")
    pair.fail_over()
    teach(learner, "c")
    pair.point_at(pair.old)
    pair.new.client.client_kill_filter(_type="normal")

    learner.check(learner.database.check_writable)
    assert learner.store_status == "unwritable"
    assert not (tmp_path / "rescue").exists()
    pair.point_at(pair.new)
    assert teach(learner, "d").version == 3


def test_a_replica_that_is_named_on_purpose_can_be_read(start, pair):
    teach(start(pair.url, idle=True), "a", "b")
    pair.replicate()

    reader = start(pair.new.url, idle=True)
    assert reader.state.version == 1
    with pytest.raises(StoreUnwritableError, match="read-only replica"):
        teach(reader, "c")
