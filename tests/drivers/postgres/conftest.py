import pytest


@pytest.fixture
def no_deadlocks(postgres_server):
    """The pool would hide a deadlock, by trying again."""
    log = postgres_server.folder / "server.log"
    before = log.read_text().count("deadlock detected")
    yield
    assert log.read_text().count("deadlock detected") == before
