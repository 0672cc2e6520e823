"""Bringing a database to the schema's present version."""

from importlib import resources

import asyncpg

_LOCK = 0x6171_776F_726B_6572  # "aqworker"


def script() -> str:
    files = sorted((resources.files(__package__) / "v1").iterdir(), key=lambda file: file.name)
    return "\n".join(file.read_text("utf-8") for file in files)


async def migrate(connection: asyncpg.Connection) -> None:
    async with connection.transaction():
        await connection.execute(f"SELECT pg_advisory_xact_lock({_LOCK})")
        if not await connection.fetchval("SELECT 1 FROM pg_namespace WHERE nspname = 'aqworker'"):
            await connection.execute(script())
