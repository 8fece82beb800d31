import pytest
from warm_record import warm_recorder


@pytest.fixture(scope="package")
def warm(tmp_path_factory):
    pytest.importorskip("torch")
    with warm_recorder(tmp_path_factory.mktemp("printed")) as run:
        yield run
