"""One file of notes from every process. Appends are atomic, so its order is the real order."""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

WORKER = "MODEL_WORKER"
"""The variable that names a worker which has a process of its own, also to its children."""


@dataclass(frozen=True)
class Note:
    at: int
    """Its place in the ledger."""
    kind: str
    subject: object
    detail: object
    run: str | None
    """Sets the notes of one run of a task apart from those of any other."""
    time: float
    pid: int
    worker: str


class Ledger:
    def __init__(self, folder, run=None):
        self._path, self._run = Path(folder, "ledger"), run

    def note(self, kind, subject=None, detail=None):
        source = self._run, time.monotonic(), os.getpid(), os.environ.get(WORKER, "")
        line = json.dumps([kind, subject, detail, *source])
        with self._path.open("ab", buffering=0) as file:
            file.write(f"\n{line}\n".encode())  # a writer that was killed may have left half a line

    def read(self) -> list[Note]:
        lines = self._path.read_bytes().splitlines()
        whole = (line for line in lines if line.endswith(b'"]'))
        return [Note(at, *json.loads(line)) for at, line in enumerate(whole)]

    def has_started(self, call):
        return f'["start", "{call}"' in self._path.read_text()
