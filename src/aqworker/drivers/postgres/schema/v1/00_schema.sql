-- Throughout, a function's planner settings are in its own header. They include `jit = off`, or the
-- cost of a forbidden step would have the query compiled on every call. A parameter that shares a
-- column's name is qualified by the function's. An advisory lock's class is
-- hashtext('aqworker.KIND').

-- IF NOT EXISTS would need the right to create schemas, even where an administrator has made this one.
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'aqworker') THEN
        CREATE SCHEMA aqworker;
    END IF;
END $$;

CREATE TABLE aqworker.migrations (
    version integer PRIMARY KEY,
    applied timestamptz NOT NULL DEFAULT now()
);

-- Gives a role all that workers and senders need, now and after upgrades, and no right to DDL.
-- It has only its caller's rights, so the owner of the tables must call it.
CREATE FUNCTION aqworker.grant_to(grantee text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    recipient constant text := ' TO ' || quote_ident(grantee);
    rights text;
    objects text;
BEGIN
    EXECUTE 'GRANT USAGE ON SCHEMA aqworker' || recipient;
    FOR rights, objects IN VALUES
        ('SELECT, INSERT, UPDATE, DELETE', 'TABLES'), ('USAGE, SELECT', 'SEQUENCES'), ('EXECUTE', 'FUNCTIONS')
    LOOP
        EXECUTE 'GRANT ' || rights || ' ON ALL ' || objects || ' IN SCHEMA aqworker' || recipient;
        EXECUTE 'ALTER DEFAULT PRIVILEGES IN SCHEMA aqworker GRANT ' || rights || ' ON ' || objects || recipient;
    END LOOP;
END $$;

-- How many bytes of payloads a function that writes may return. The server sends a reply before it
-- commits. If that overflowed the socket's buffer, a client that froze would keep its locks.
CREATE FUNCTION aqworker.reply_limit() RETURNS integer LANGUAGE sql IMMUTABLE AS $$
    SELECT 32768
$$;
