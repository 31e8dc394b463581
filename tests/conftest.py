"""Fixtures and rules for the whole suite."""

import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from tests.processes import RedisServer

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def fail_if_skipped_in_ci(report):
    """CI has everything but a GPU, so any other skip means that a check silently did not run."""
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and os.environ.get("CI") == "true" and not report.nodeid.startswith("tests/gpu"):
        report.outcome = "failed"
        report.longrepr = f"In CI a skip is a failure. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))


@pytest.fixture(scope="session")
def needs_redis():
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed (on Debian: apt-get install redis-server)")


@pytest.fixture
def redis_server(needs_redis, tmp_path_factory):
    """An empty Redis for this test alone, which may kill, freeze or reconfigure it."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(params=["sqlite", "redis"])
def store_url(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return f"sqlite:///{tmp_path / 'state.db'}"
