from pathlib import Path

import pytest

from aqworker.config.urls import parse_url


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("redis://", "redis://localhost:6379/0"),
        (" REDIS://Cache:7000/2/\n", "redis://cache:7000/2"),
        (
            "rediss://:p@ss:w%2F@[::1]?ssl_ca_certs=/ca",
            "rediss://:p%40ss%3Aw%2F@[::1]:6379/0?ssl_ca_certs=/ca",
        ),
        ("unix:///run/a@b.sock?db=1", "unix:///run/a@b.sock?db=1"),
        ("pyamqp://guest@localhost//", "amqp://guest@localhost:5672//"),
        ("pyamqps://u:p@mq/shop", "amqps://u:p@mq:5671/shop"),
        ("amqp://mq", "amqp://mq:5672//"),
        ("sqlite:///data/q.db", str(Path.cwd() / "data/q.db")),
        ("sqlite:////nowhere/q.db", "/nowhere/q.db"),
        ("'redis://cache//'", "redis://cache:6379/0"),
        ("librabbitmq://u:100%@mq", "amqp://u:100%25@mq:5672//"),
    ],
    ids=range(11),
)
def test_a_url_is_read_as_meant(text, address):
    assert parse_url(text).address == address


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("redis://:hunter2#x@cache", "write / as %2F"),
        ("redis://evil.example/hunter2@cache", "write / as %2F"),
        ("amqp://user:123/hunter2@mq", "write / as %2F"),
        ("amqp://user:hunter2?@mq", "write / as %2F"),
        ("redis://user:hunter2", "bad host or port"),
        ("redis://cache:99999", "bad host or port"),
        ("redis://hunter2@cache", "no password"),
        ("redis://:hunter2@cache/zero", "database number"),
        ("hunter2@localhost:6379", "must start with redis://"),
        ("mysql://u:hunter2@db", "not mysql://"),
        ("redis+socket:///run/redis.sock", "write unix:///"),
        ("db+sqlite:///results.db", "write sqlite:///"),
        ("rpc://", "set no store"),
        ("memory://", "use the harness"),
        ("redis://:hunter2%ab@cache", "Write it as %25"),
        ("redis://:hunter2@cache # production", "Remove the comment"),
        (" ", "is empty"),
        ("sqlite://q.db", "sqlite:///relative"),
        ("sqlite:///:memory:", "must name a file"),
        ("unix://hunter2", "must name a socket"),
        ("redis://:hunter2@a,b", "several servers only as"),
        ("amqp://u:hunter2@a;redis://b", "one kind only"),
        ("amqp://u:hunter2@a/shop;amqp://u:hunter2@b/other", "differ only in their hosts"),
        ("redis+cluster://:p@a;rediss+cluster://:p@b", "differ only in their hosts"),
        ("redis+cluster://:p@a;redis+cluster://:hunter2@b", "differ only in their hosts"),
        ("amqp://u:hunter2@a:5672/;b:5672", "a whole URL after each"),
        ("redis+cluster://:hunter2@a?db=2", "only one database"),
        ("amqp://u:hunter2@a,,b", "bad host or port"),
        ("redis+sentinel://:hunter2@a,b/0", "must name the primary"),
        ("redis+cluster://:hunter2@a/1", "only one database"),
    ],
)
def test_a_bad_url_is_refused_without_being_echoed(text, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        parse_url(text)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    "text",
    [
        "amqp://u:p@a, b:5673/shop",
        "amqp://u:p@a/shop; pyamqp://u:p@b:5673/shop;",
        ["amqp://u:p@a/shop", "amqp://u:p@b:5673/shop"],
    ],
)
def test_several_servers_can_be_named_in_several_ways(text):
    assert parse_url(text).addresses == ("amqp://u:p@a:5672/shop", "amqp://u:p@b:5673/shop")


def test_a_sentinel_url_names_its_primary_and_hides_both_passwords():
    url = parse_url("Sentinel://:hunter2@a,[::1]:1/main/2?sentinel_password=hunter2")
    assert (url.servers, url.service) == ([("a", 26379), ("::1", 1)], "main")
    assert str(url) == "redis+sentinel://:***@a:26379,[::1]:1/main/2"


@pytest.mark.parametrize("rest", ["://a", "s://a", "+cluster://a,b", "s+sentinel://a/main"])
def test_valkey_is_another_name_for_redis(rest):
    assert parse_url(f"valkey{rest}") == parse_url(f"redis{rest}")
