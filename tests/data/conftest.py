import pytest

from tests.data import real_templates


@pytest.fixture(scope="session")
def encoder_with(tmp_path_factory):
    return real_templates.encoders(tmp_path_factory)
