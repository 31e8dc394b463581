from tests.state.fixtures import bundle, loop, short_log, start  # noqa: F401
