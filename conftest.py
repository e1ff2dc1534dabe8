import pytest

from tests.harness import Lab


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab
        lab.print_logs()
