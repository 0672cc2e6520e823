"""The file that `--statedb` names."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from aqworker.batching import Batcher
from aqworker.errors import ImproperlyConfigured
from aqworker.message import Undecodable, Versioned, decoder, encode

VERSION = 1

Snapshot = Callable[[], dict[str, float]]


class _State(Versioned):
    revoked: dict[str, float]
    """The key of each revocation, and when it expires."""


_decode = decoder(_State, VERSION, "a worker's state")


class StateFile:
    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._saves: Batcher[Snapshot, None] = Batcher(self._save_latest)

    def load(self) -> dict[str, float]:
        try:
            body = self._path.read_bytes()
            return _decode(body).revoked if body.strip() else {}
        except FileNotFoundError:
            return {}
        except (OSError, Undecodable) as error:
            raise ImproperlyConfigured(
                f"cannot read the state file {self._path}: {error}"
            ) from None

    async def save(self, snapshot: Snapshot) -> None:
        """Return once the state, as it is now or later, is on disk."""
        await self._saves.submit(snapshot)

    async def _save_latest(self, snapshots: list[Snapshot]) -> list[None]:
        body = encode(_State(VERSION, snapshots[-1]()))
        try:
            await asyncio.to_thread(self._replace, body)
        except OSError as error:
            raise ImproperlyConfigured(
                f"cannot write the state file {self._path}: {error}"
            ) from None
        return [None] * len(snapshots)

    def _replace(self, body: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_name(f"{self._path.name}.{os.getpid()}.part")
        with draft.open("wb") as file:
            file.write(body)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._path)
