import pytest

from aqworker.errors import ImproperlyConfigured
from tests.support.postgres import PostgresServer
from tests.support.postgres_connections import end_sessions
from tests.support.tls import Certificates

IS_ENCRYPTED = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


@pytest.fixture(scope="module")
def server(tmp_path_factory, tls, postgres_server):
    with PostgresServer(tmp_path_factory.mktemp("postgres"), tls=tls) as server:
        yield server


@pytest.fixture(autouse=True)
def _no_files_of_libpq(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


async def test_sslmode_means_what_it_does_to_libpq(connect, server, tls):
    by_name = server.url.replace("127.0.0.1", "localhost")
    for url, is_encrypted in [
        (server.url, True),
        (f"{server.url}?sslmode=disable", False),
        (f"{server.url}?sslmode=require", True),
        (f"{by_name}?sslmode=verify-ca&sslrootcert={tls.authority}", True),
        (f"{server.url}?sslmode=verify-full&sslrootcert={tls.authority}", True),
        (f"{server.url}?sslrootcert={tls.authority}&pgbouncer=true", True),
    ]:
        assert await connect(url).value(IS_ENCRYPTED) == is_encrypted


async def test_the_systems_authorities_are_trusted_if_the_url_names_none(
    connect, server, tls, monkeypatch
):
    monkeypatch.setenv("SSL_CERT_FILE", str(tls.authority))
    for query in ("sslmode=verify-full", "sslrootcert=system", "channel_binding=require"):
        assert await connect(f"{server.url}?{query}").value(IS_ENCRYPTED)


async def test_an_untrusted_certificate_or_another_hosts_is_refused(
    connect, server, tls, tmp_path, monkeypatch
):
    stranger = Certificates(tmp_path).authority
    monkeypatch.setenv("SSL_CERT_FILE", str(stranger))
    by_name = server.url.replace("127.0.0.1", "localhost")
    for url, cause in [
        (f"{server.url}?ssl=true", "certificate verify failed"),
        (f"{server.url}?sslmode=require&channel_binding=require", "certificate verify failed"),
        (f"{server.url}?sslmode=require&sslrootcert={stranger}", "certificate verify failed"),
        (f"{by_name}?sslrootcert={tls.authority}", "not valid for 'localhost'"),
        (f"{server.url}?sslrootcert=/no/such.pem", "sslrootcert must be a file"),
        (f"{server.url}?sslrootcert={__file__}", "no certificate"),
    ]:
        with pytest.raises(ImproperlyConfigured, match=cause):
            await connect(url).connect()


async def test_an_idle_connection_that_the_server_closed_fails_no_call(connect, server):
    postgres = connect(f"{server.url}?sslmode=require")
    pid = await postgres.value("SELECT pg_backend_pid()")
    assert await postgres.value("SELECT pg_backend_pid()") == pid
    end_sessions(server, [pid])
    assert await postgres.value("SELECT pg_backend_pid()") != pid
