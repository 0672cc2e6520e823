"""What history keeps and shows of the secrets that errors quote."""

from pydantic import BaseModel

from aqworker import Retry
from aqworker.drivers.store import Space
from aqworker.formats import message, previews
from tests.support.marks import ANY_STORE
from tests.support.waiting import until_letters

pytestmark = ANY_STORE


class Account(BaseModel):
    user: str
    _token: str = ""
    _label: str = ""


async def test_the_copy_that_lists_a_failure_has_no_hidden_argument(app):
    @app.task(name="login", hide_arguments=True, ignore_result=True)
    async def login(password: str) -> None:
        raise PermissionError(f"{password} is wrong")

    job = await login.enqueue("hunter2")
    async with app.worker():
        await until_letters(app)
    assert b"hunter2" not in await app.backend().store.read(f":{job.id}", Space.FAILED)
    assert (await app.jobs.get(job.id)).failure.message == "<hidden> is wrong"


async def test_a_credential_in_an_attribute_is_hidden_in_errors_too(app):
    @app.task(name="sync", retry=Retry(2, backoff=0))
    async def sync(account: Account) -> None:
        raise PermissionError(f"{account._token} is wrong for {account._label}")

    account = Account(user="ann")
    account._token, account._label = "hunter2", "shop-7"
    assert (await (await sync.enqueue(account)).status()).args == [
        {"user": "ann", "_token": "<hidden>", "_label": "<hidden>"}
    ]
    async with app.worker():
        (letter,) = await until_letters(app)
    (job,) = await app.jobs.list(search="shop-7")
    for failure in job.failure, job.earlier_attempts[0].failure, letter.redacted().failure:
        assert failure.message == "<hidden> is wrong for shop-7"
    assert "hunter2" not in repr(previews.arguments(message.decode(letter.body)))
    assert await app.jobs.list(search="hunter2") == []
    assert await app.dead_letters.list(search="hunter2") == []
