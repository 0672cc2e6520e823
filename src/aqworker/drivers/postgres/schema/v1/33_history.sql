-- The list of jobs. drivers/history.py says what the indexes are. Times of enqueue are Unix
-- microseconds.
--
-- PENDING jobs and successes share one index, whose columns a result does not change. So a quick
-- job's only update stays HOT. The other states are few, and are found without passing those two.
CREATE INDEX entries_usual ON aqworker.entries (ns, sent, key)
    WHERE sent IS NOT NULL AND listed IS NULL;
CREATE INDEX entries_unusual ON aqworker.entries (ns, listed, sent, key) WHERE listed IS NOT NULL;

-- The index of failures. Its rows are narrow and not compressed, so that a search is quick.
CREATE TABLE aqworker.failures (
    expires timestamptz NOT NULL,
    sent    bigint NOT NULL,
    ns      text COLLATE "C" NOT NULL,
    id      bytea NOT NULL,
    key     bytea NOT NULL,  -- that of the entry with the record
    text    bytea NOT NULL,
    PRIMARY KEY (ns, sent, id, key)
) WITH (toast_tuple_target = 8160);
CREATE INDEX failures_expiry ON aqworker.failures (expires);

CREATE FUNCTION aqworker.add_failures(
    namespace text, sents bigint[], ids bytea[], keys bytea[], texts bytea[], ttls float8[]
) RETURNS void LANGUAGE sql AS $$
    INSERT INTO aqworker.failures (ns, sent, id, key, text, expires)
    SELECT namespace, sent, id, key, f.text, aqworker.expiry(clock_timestamp(), ttl)
    FROM unnest(sents, ids, keys, texts, ttls) AS f (sent, id, key, text, ttl) ORDER BY sent, id, key
    ON CONFLICT DO NOTHING
$$;

CREATE FUNCTION aqworker.drop_failures(namespace text, sents bigint[], ids bytea[], keys bytea[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    f record;
BEGIN
    FOR f IN SELECT * FROM unnest(sents, ids, keys) AS f (sent, id, key) ORDER BY 1, 2, 3 LOOP
        DELETE FROM aqworker.failures
        WHERE ns = namespace AND sent = f.sent AND id = f.id AND key = f.key;
    END LOOP;
END $$;

-- Looks at up to `reach` jobs of an index, newest first. Returns the first `most` that match all
-- the LIKE patterns. If it stops for its reach, the last row is the last that it has looked at.
CREATE FUNCTION aqworker.walk_history(
    namespace text, which text, before_sent bigint, before_id bytea, since bigint,
    patterns bytea[], most integer, reach integer
) RETURNS TABLE (sent bigint, id bytea, key bytea, matches boolean, is_last boolean)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    -- A long body is compressed or out of line, so the reader looks at it instead.
    in_body CONSTANT text := 'pg_column_size(body) > 1500 OR body LIKE ALL ($6)';
    parts text[] := CASE which
        WHEN 'failed' THEN ARRAY['failures', 'id', 'true', 'text = '''' OR text LIKE ALL ($6)']
        WHEN 'unfinished' THEN
            ARRAY['entries', 'key', 'listed IS NULL', format('NOT final AND (%s)', in_body)]
        WHEN 'succeeded' THEN
            ARRAY['entries', 'key', 'listed IS NULL', format('final AND (%s)', in_body)]
        ELSE ARRAY['entries', 'key', 'listed = $2', in_body]
    END;
BEGIN
    RETURN QUERY EXECUTE format(
        'SELECT * FROM ('
        '    SELECT sent, %2$I, key, expires > now() AND (%4$s) AS matches,'
        '           row_number() OVER (ORDER BY sent DESC, %2$I DESC ROWS CURRENT ROW) = $8 AS last'
        '    FROM aqworker.%1$I'
        '    WHERE ns = $1 AND %3$s AND (sent, %2$I) < ($3, $4) AND sent >= $5'
        '    ORDER BY sent DESC, %2$I DESC LIMIT $8'
        ') AS seen WHERE matches OR last LIMIT $7',
        VARIADIC parts
    ) USING namespace, which, before_sent, before_id, since, patterns, most, reach;
END $$;

-- The large arguments of jobs that have ended, in the order of their ending.
CREATE TABLE aqworker.retired_arguments (
    expires timestamptz NOT NULL,
    start   bigint NOT NULL,  -- how many bytes were counted before these
    size    bigint NOT NULL,
    ns      text COLLATE "C" NOT NULL,
    name    bytea NOT NULL,
    PRIMARY KEY (ns, name)
);
CREATE INDEX retired_arguments_in_order ON aqworker.retired_arguments (ns, start);
CREATE INDEX retired_arguments_expiry ON aqworker.retired_arguments (expires);

-- Counts ended jobs' arguments against a budget, and returns the names of those beyond it.
CREATE FUNCTION aqworker.retire_arguments(
    namespace text, names bytea[], sizes bigint[], ttl float8, budget bigint
) RETURNS SETOF bytea LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    total bigint;
    a record;
BEGIN
    PERFORM aqworker.lock_keys('retired_arguments', namespace, ARRAY['']);
    total := coalesce((
        SELECT start + size FROM aqworker.retired_arguments
        WHERE ns = namespace ORDER BY start DESC LIMIT 1
    ), 0);
    FOR a IN SELECT * FROM unnest(names, sizes) AS a (name, size) LOOP
        INSERT INTO aqworker.retired_arguments (ns, name, start, size, expires)
        VALUES (namespace, a.name, total, a.size, aqworker.expiry(clock_timestamp(), ttl))
        ON CONFLICT DO NOTHING;
        IF FOUND THEN
            total := total + a.size;
        END IF;
    END LOOP;
    RETURN QUERY WITH evicted AS (
        DELETE FROM aqworker.retired_arguments
        WHERE ns = namespace AND start < total - budget RETURNING name
    ) SELECT name FROM evicted;
END $$;
