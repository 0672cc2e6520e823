"""The usual choices of brokers for a test. docs/contributing.md says how to choose."""

import pytest

# `also` names the brokers that only `--brokers=all` and `--brokers=others` run.
ANY_BROKER = pytest.mark.on("redis", also=["sqlite", "postgres", "amqp"])
ANY_STORE = pytest.mark.on("redis", also=["sqlite", "postgres", "amqp+store"])
BOTH_STORES = pytest.mark.on("sqlite", "redis", also=["postgres", "amqp+store"])
WITH_AND_WITHOUT_STORE = pytest.mark.on("redis", "amqp", also=["sqlite", "postgres"])

EVERY_BROKER = pytest.mark.on("sqlite", "redis", "amqp", also=["postgres"])
EVERY_STORE = pytest.mark.on("sqlite", "redis", "amqp+store", also=["postgres"])
EVERYWHERE = pytest.mark.on("sqlite", "redis", "amqp", "amqp+store", also=["postgres"])
