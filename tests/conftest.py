import collections
import os
import random

import pytest
from hypothesis import settings

from tests.oracles.plain import ROOT
from tests.support import pool, s3

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made
os.environ.update(s3.environment())
# The scripts that tests start import `tests` too.
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=300, database=None)
settings.load_profile("quick")


@pytest.fixture(params=["auto", pytest.param("torch", marks=pytest.mark.slow)])
def transport(request):
    """Options are tried on one transport, since comm/test_transports.py holds all transports to one contract.

    A test that is about the transport itself asks for both with `@every_transport`.
    """
    return request.param


def pytest_addoption(parser):
    parser.addoption("--backend", choices=["strict", "sim", "npu"], help="run the pools' tests there")
    parser.addoption("--sample", action="store_true", help="count two thirds of `sampled` cases as slow")


def pytest_configure(config):
    pool.default_backend = config.getoption("backend")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Leave a third of each `sampled` test's cases in the quick set, the same ones every time."""
    if not config.getoption("sample"):
        return
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            cases[item.path, item.originalname].append(item)
    for (_, name), own in cases.items():
        for item in random.Random(name).sample(own, 2 * len(own) // 3):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module", autouse=True)
def new_pools():
    """Files run in another order each time, so none may see what another has left in the workers."""
    yield
    pool.close_all()


@pytest.fixture(scope="session")
def endpoint():
    """The address of an S3 server."""
    pytest.importorskip("moto.server")
    with s3.moto() as address:
        yield address


@pytest.fixture
def bucket(endpoint):
    return s3.new_bucket(endpoint)
