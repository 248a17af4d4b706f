import pytest

from tests.export.exporting import arm_dataset
from tests.support.foreign import varied_rlds


@pytest.fixture(scope="session")
def arm(tmp_path_factory):
    return arm_dataset(tmp_path_factory.mktemp("arm"))


@pytest.fixture(scope="session")
def foreign(tmp_path_factory):
    return varied_rlds(tmp_path_factory.mktemp("foreign"))
