import pytest

from tests.harness import Lab


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("shared")) as lab:
        lab.start_server(None, "--dead-after", "600", tokens=True)
        yield lab


@pytest.fixture
def shared(_shared_server):
    """One server with tokens for many tests, each of which brings its own task and names."""
    yield _shared_server
    _shared_server.print_logs()
    assert "Traceback" not in _shared_server.server.output
