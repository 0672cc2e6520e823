import pytest

from tests.support.celery_sample import OutOfStock


@pytest.fixture
def sums(app, ran):
    """Give the app a few tasks. `ran` gets the arguments of `note`."""

    @app.task(name="add")
    async def add(x, y):
        return x + y

    @app.task(name="total")
    async def total(numbers):
        return sum(numbers)

    @app.task(name="echo")
    async def echo(value):
        return value

    @app.task(name="fail")
    async def fail(*args):
        raise OutOfStock(*args)

    @app.task(name="note")
    async def note(value):
        ran.append(value)
        return value

    return app
