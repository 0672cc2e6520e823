import pytest

from aqworker.integrations.celery import CeleryClient


@pytest.fixture(params=["stored", "rpc"])
def backend(request, site):
    if request.param == "rpc":
        site.settings["result_backend"] = "rpc://"
    return request.param


@pytest.fixture
async def celery(site):
    async with CeleryClient(site.app) as client:
        yield client
