"""A process's leases on one Redis, as the worker sees them. renewal.py renews them."""

import secrets

from aqworker.drivers.liveness.leases import Dependent, RenewedLeases
from aqworker.drivers.liveness.renewal import RenewalReport, RenewalSettings
from aqworker.drivers.redis.connection import RedisConnection
from aqworker.drivers.redis.connection.renewal import LeaseSpec, RedisRenewer, serve


class RedisLeases(RenewedLeases[LeaseSpec]):
    _service = f"{serve.__module__}:serve"
    _report_type = RenewalReport[LeaseSpec]
    _own: RedisRenewer

    def __init__(self, connection: RedisConnection, duration: float) -> None:
        terms = RenewalSettings.new(connection.url, connection.namespace, duration)
        super().__init__(RedisRenewer(connection, terms), connection.dialer.access)
        self._dialer = connection.dialer

    def new_holder(self) -> str:
        return f"{self.terms.process}-{secrets.token_hex(4)}"

    async def acquire(self, lease: LeaseSpec, dependent: Dependent | None = None) -> None:
        await self._own.renew(lease)
        await self.keep(lease, dependent)

    async def _refresh_login(self) -> None:
        await self._dialer.login()
