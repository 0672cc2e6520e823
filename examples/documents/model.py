"""Stands in for a language model: it is slow, it streams, and it seldom answers alike twice."""

import asyncio
import random
import re
from collections import Counter
from collections.abc import AsyncIterator

SECONDS_PER_TOKEN = 0.1
OPENINGS = ("This document is about", "The pages deal with", "The main topics are")


class Unreadable(Exception):
    pass


async def gist(page: str) -> str:
    """Return a page's first sentence."""
    await asyncio.sleep(5 * SECONDS_PER_TOKEN)
    if not any(map(str.isalpha, page)):
        raise Unreadable("it has no words")
    sentence, *_ = re.split(r"(?<=[.!?])\s", page.strip(), maxsplit=1)
    return sentence[:200]


async def summary(gists: list[str]) -> AsyncIterator[str]:
    """Yield a summary, one word at a time."""
    text = " ".join(gists)
    topics = [word for word, _ in Counter(re.findall(r"\w{6,}", text.lower())).most_common(8)]
    random.shuffle(topics)
    answer = f"{random.choice(OPENINGS)} {', '.join(topics) or 'little'}. {text}"
    for token in re.findall(r"\s*\S+", answer):
        await asyncio.sleep(SECONDS_PER_TOKEN)
        yield token
