"""Where photos are kept: a folder for each, under its customer's."""

import os
from dataclasses import dataclass
from pathlib import Path


def root() -> Path:
    return Path(os.environ.get("PHOTOS_FOLDER", ".photos"))


@dataclass(frozen=True)
class Photo:
    customer: str
    id: str

    @property
    def folder(self) -> Path:
        return root() / self.customer / self.id

    @property
    def original(self) -> Path:
        return self.folder / "original"

    @property
    def manifest(self) -> Path:
        """It is written last, so a photo that has one is complete."""
        return self.folder / "manifest.json"

    def thumbnail(self, size: int) -> Path:
        return self.folder / f"{size}.jpg"

    def save(self, data: bytes) -> None:
        self.folder.mkdir(parents=True)
        self.original.write_bytes(data)


@dataclass(frozen=True)
class Thumbnail:
    url: str
    width: int
    height: int
