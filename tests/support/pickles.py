"""Evidence that something was unpickled."""

from pathlib import Path


class Touch:
    """Unpickling this creates the file `path`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)
