import pytest

from jobyard import App


@pytest.fixture
def app():
    """These tests are about what lies above the store, so one store will do."""
    return App("memory://")
