import pool
import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=300, database=None)
settings.load_profile("quick")


@pytest.fixture(params=["auto", "torch"])
def transport(request):
    return request.param


def pytest_sessionfinish():
    pool.close_all()
