"""Users' names, as they are stored in columns of text."""

import functools


@functools.lru_cache(1024)
def escaped(name: str) -> str:
    """Return printable ASCII. Text cannot hold a zero byte, nor what its encoding lacks."""
    return name.encode("unicode_escape").decode()


def unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape")
