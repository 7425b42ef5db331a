from functools import cache

import pytest

from tests.data import real_templates


@pytest.fixture(scope="session")
def encoder_with(tmp_path_factory):
    return real_templates.encoders(tmp_path_factory)


@pytest.fixture(scope="session")
def encoder_for(encoder_with):
    """As `encoder_with`, for tests that can share an encoder: they neither change it nor read its warnings."""
    return cache(encoder_with)
