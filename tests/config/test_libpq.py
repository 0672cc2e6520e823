import os

import pytest

from aqworker.config.urls import parse_url

SHOP = "postgresql://u:p%2B%40@db:5432/shop"


@pytest.fixture(autouse=True)
def _no_variables_of_libpq(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    "text",
    [
        "postgres://u:p+@@DB/shop",
        "postgresql+asyncpg://u:p+%40@db/shop?prepared_statement_cache_size=0",
        "postgresql+psycopg2://u:p+%40@db:5432/shop?keepalives=1&keepalives_idle=30",
        "db+postgresql+psycopg://u:p+%40@db/%73hop?target_session_attrs=read-write",
        "postgresql://db/shop?user=u&password=p+%40&pgbouncer=false&channel_binding=prefer",
        "postgresql://u:p+%40@/?host=db&port=5432&dbname=shop&schema=public",
    ],
    ids=range(6),
)
def test_two_spellings_of_one_database_are_equal(text):
    assert parse_url(text) == parse_url(SHOP)
    assert (parse_url(text).address, str(parse_url(text))) == (
        SHOP,
        "postgresql://u:***@db:5432/shop",
    )


@pytest.mark.parametrize(
    ("text", "places"),
    [
        ("u@db", ["u@db:5432/u"]),
        ("db", ["db:5432/"]),
        ("u@/shop?host=/run/Pg/", ["u@%2Frun%2FPg:5432/shop"]),
        ("u@%2Frun%2FPg:6432/shop", ["u@%2Frun%2FPg:6432/shop"]),
        ("u@a,[::1]:7/shop", ["u@a:5432/shop", "u@[::1]:7/shop"]),
        ("u@/shop?host=a:1&host=b:2", ["u@a:1/shop", "u@b:2/shop"]),
        ("u@/shop?host=a,::1&port=1,2", ["u@a:1/shop", "u@[::1]:2/shop"]),
    ],
)
def test_hosts_sockets_and_databases_are_found_where_libpq_finds_them(text, places):
    addresses = parse_url(f"postgresql://{text}").addresses
    assert addresses == tuple(f"postgresql://{place}" for place in places)


def test_the_variables_of_libpq_fill_in_only_what_a_url_leaves_out(monkeypatch):
    for name, value in {"HOST": "h", "PORT": "7", "USER": "me", "DATABASE": "d"}.items():
        monkeypatch.setenv(f"PG{name}", value)
    assert parse_url("postgresql://").address == "postgresql://me@h:7/d"
    assert parse_url(SHOP).address == SHOP


@pytest.mark.parametrize(
    ("query", "meant"),
    [
        ("sslmode=require", "sslmode=require"),
        ("ssl=require", "sslmode=require"),
        ("ssl=True", "sslmode=verify-full"),
        ("ssl=false", "sslmode=disable"),
        ("sslrootcert=/ca", "sslmode=verify-full&sslrootcert=/ca"),
        ("sslrootcert=/ca&sslmode=verify-ca", "sslmode=verify-ca&sslrootcert=/ca"),
        ("sslmode=require&channel_binding=require", "sslmode=verify-full"),
        ("pgbouncer=1&options=-c+a%3Db", "options=-c%20a%3Db&pgbouncer=true"),
    ],
)
def test_the_options_of_hosted_providers_are_read_as_meant(query, meant):
    assert parse_url(f"{SHOP}?{query}").address == f"{SHOP}?{meant}"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("u:hunter2@db/shop?sslmod=require", "cannot honour, sslmod. It takes .*sslmode"),
        ("db/shop?password=a&hunter2", "cannot honour. It takes"),
        ("db/shop?password=hunter2@x", "write / as %2F"),
        ("db/shop?sslmode=hunter2", "bad sslmode. It must be one of disable"),
        ("db/shop?target_session_attrs=standby", "must be one of any, read-write"),
        ("db/shop?gssencmode=require", "bad gssencmode"),
        ("db/shop?connect_timeout=soon", "whole number of seconds"),
        ("db/shop?sslmode=disable&channel_binding=require", "needs TLS"),
        ("/shop?host=a,b,c&port=1,2", "one for each host"),
        ("/shop?host=hunter2%40other", "bad host or port"),
        ("u:hunter2", "bad host or port"),
        ("db/shop?port=hunter2", "bad host or port"),
    ],
)
def test_a_bad_url_is_refused_without_being_echoed(text, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        parse_url(f"postgresql://{text}")
    assert "hunter2" not in str(caught.value)


def test_no_password_is_shown():
    url = parse_url("postgresql://u@db/shop?password=hunter2&sslpassword=hunter2&ssl=1")
    assert "hunter2" not in f"{url} {url!r} {url.parts()}"
    assert url.parts()["ssl"]
