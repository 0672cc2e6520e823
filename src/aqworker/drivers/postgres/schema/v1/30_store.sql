-- Jobs' records, and whatever else the store keeps under an id. A row that has expired counts as
-- absent, whether or not it has been swept.
--
-- A job's result replaces its PENDING record in place (a HOT update), and touches no index. For
-- that, half of each page is left free, and the sweeper's index is on `sweep_at`, not on `expires`.
CREATE TABLE aqworker.entries (
    expires  timestamptz NOT NULL,
    sweep_at timestamptz NOT NULL,
    step     bigint NOT NULL,
    sent     bigint,  -- this and `listed` are for the indexes in 33_history.sql
    final    boolean NOT NULL,
    ns       text COLLATE "C" NOT NULL,
    key      bytea NOT NULL,  -- the space and the id, in UTF-8
    token    text COLLATE "C" NOT NULL,
    listed   text COLLATE "C",
    body     bytea NOT NULL,
    PRIMARY KEY (ns, key)
) WITH (
    fillfactor = 50,
    vacuum_truncate = false  -- truncating locks the table against the application's inserts
);
CREATE INDEX entries_to_sweep ON aqworker.entries (sweep_at);

-- The end of a lifetime, which is cut to what a timestamp can hold.
CREATE FUNCTION aqworker.expiry(start timestamptz, ttl float8) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT start + least(ttl, 1e11) * interval '1 second'
$$;

-- When the sweeper should look at an entry: soon after it expires, and within 25 hours. A write
-- only ever brings this forward, so a result that is kept for a day or more leaves it unchanged.
CREATE FUNCTION aqworker.sweep_time(start timestamptz, ttl float8) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT start + least(ttl, 86400) * 25 / 24 * interval '1 second'
$$;

-- Adds entries whose ids are new. It reads and locks no other row, so it cannot make an
-- application's transaction wait or fail, at any isolation level.
CREATE FUNCTION aqworker.insert_entries(
    namespace text, keys bytea[], tokens text[], steps bigint[], finals boolean[], ttls float8[],
    bodies bytea[], sents bigint[]
) RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    INSERT INTO aqworker.entries (ns, key, token, step, final, expires, sweep_at, body, sent)
    SELECT namespace, e.key, e.token, e.step, e.final,
           aqworker.expiry(moment, e.ttl), aqworker.sweep_time(moment, e.ttl), e.body, e.sent
    FROM unnest(keys, tokens, steps, finals, ttls, bodies, sents)
        AS e (key, token, step, final, ttl, body, sent);
END $$;

-- Stores entries, as if one after another. A final entry never changes, a job never goes back a
-- step, and no job overwrites another. Like every function here, it locks entries in key order.
-- In `sents` and `listings`, -1 and '' stand for NULL.
CREATE FUNCTION aqworker.write(
    namespace text, keys bytea[], tokens text[], steps bigint[], finals boolean[], ttls float8[],
    bodies bytea[], sents bigint[], listings text[]
) RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    IF cardinality(keys) > 1 THEN
        -- One INSERT cannot change a row twice.
        IF (SELECT count(DISTINCT key) FROM unnest(keys) AS key) < cardinality(keys) THEN
            PERFORM aqworker.write(
                namespace, ARRAY[e.key], ARRAY[e.token], ARRAY[e.step], ARRAY[e.final],
                ARRAY[e.ttl], ARRAY[e.body], ARRAY[e.sent], ARRAY[e.listed]
            )
            FROM unnest(keys, tokens, steps, finals, ttls, bodies, sents, listings)
                WITH ORDINALITY AS e (key, token, step, final, ttl, body, sent, listed, place)
            ORDER BY e.key, e.place;
            RETURN;
        END IF;
    END IF;

    INSERT INTO aqworker.entries AS old
        (ns, key, token, step, final, expires, sweep_at, body, sent, listed)
    SELECT namespace, e.key, e.token, e.step, e.final,
           aqworker.expiry(moment, e.ttl), aqworker.sweep_time(moment, e.ttl), e.body,
           nullif(e.sent, -1), nullif(e.listed, '')
    FROM unnest(keys, tokens, steps, finals, ttls, bodies, sents, listings)
        AS e (key, token, step, final, ttl, body, sent, listed)
    ORDER BY e.key
    ON CONFLICT (ns, key) DO UPDATE
    SET token = excluded.token, step = excluded.step, final = excluded.final, body = excluded.body,
        expires = excluded.expires, sweep_at = least(old.sweep_at, excluded.sweep_at),
        sent = excluded.sent, listed = excluded.listed
    WHERE old.expires <= moment
       OR old.token = excluded.token AND NOT old.final
          AND (excluded.final OR excluded.step >= old.step);
END $$;

-- Starts new jobs. Returns for each entry NULL, or the step of the entry that keeps the id: an
-- unfinished one, or a final one with the same token. At most one unfinished job has an id.
CREATE FUNCTION aqworker.claim_entries(
    namespace text, keys bytea[], tokens text[], steps bigint[], finals boolean[], ttls float8[],
    bodies bytea[], sents bigint[], listings text[]
) RETURNS SETOF bigint LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    rivals bigint[] := array_fill(NULL::bigint, ARRAY[cardinality(keys)]);
    e record;
BEGIN
    FOR e IN
        SELECT * FROM unnest(keys, tokens, steps, finals, ttls, bodies, sents, listings)
            WITH ORDINALITY AS e (key, token, step, final, ttl, body, sent, listed, place)
        ORDER BY key, place
    LOOP
        INSERT INTO aqworker.entries AS old
            (ns, key, token, step, final, expires, sweep_at, body, sent, listed)
        VALUES (namespace, e.key, e.token, e.step, e.final,
                aqworker.expiry(moment, e.ttl), aqworker.sweep_time(moment, e.ttl), e.body,
                nullif(e.sent, -1), nullif(e.listed, ''))
        ON CONFLICT (ns, key) DO UPDATE
        SET token = e.token, step = e.step, final = e.final, body = e.body,
            expires = excluded.expires, sweep_at = excluded.sweep_at,
            sent = excluded.sent, listed = excluded.listed
        WHERE old.expires <= moment OR old.final AND (e.token = '' OR old.token <> e.token);
        IF NOT FOUND THEN  -- the rival's row is locked all the same
            rivals[e.place] :=
                (SELECT step FROM aqworker.entries WHERE ns = namespace AND key = e.key);
        END IF;
    END LOOP;
    RETURN QUERY SELECT unnest(rivals);
END $$;

-- Returns each key's body, or NULL. It stops early once it has returned 4 MiB.
CREATE FUNCTION aqworker.read_entries(namespace text, keys bytea[])
RETURNS SETOF bytea LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    bytes bigint := 0;
    found_body bytea;
BEGIN
    FOR found_body IN
        SELECT (SELECT body FROM aqworker.entries
                WHERE ns = namespace AND key = wanted AND expires > moment)
        FROM unnest(keys) AS wanted
    LOOP
        RETURN NEXT found_body;
        bytes := bytes + coalesce(length(found_body), 0);
        EXIT WHEN bytes >= 4194304;
    END LOOP;
END $$;

-- Returns when each key's entry expires, in Unix seconds, or NULL if it has none.
CREATE FUNCTION aqworker.entry_expiries(namespace text, keys bytea[])
RETURNS float8[] LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN ARRAY(
        SELECT (SELECT date_part('epoch', expires) FROM aqworker.entries
                WHERE ns = namespace AND key = wanted)
        FROM unnest(keys) AS wanted
    );
END $$;

CREATE FUNCTION aqworker.time_left(namespace text, keys bytea[])
RETURNS SETOF float8 LANGUAGE sql AS $$
    SELECT greatest(0, expires - date_part('epoch', clock_timestamp()))
    FROM unnest(aqworker.entry_expiries(namespace, keys)) AS expires
$$;

-- Shortens the lives of final entries. A later job that has taken an id is left alone.
CREATE FUNCTION aqworker.expire_entries(namespace text, keys bytea[], tokens text[], ttl float8)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    ending timestamptz := aqworker.expiry(clock_timestamp(), ttl);
    e record;
BEGIN
    FOR e IN SELECT * FROM unnest(keys, tokens) AS e (key, token) ORDER BY key LOOP
        UPDATE aqworker.entries SET expires = ending, sweep_at = least(sweep_at, ending)
        WHERE ns = namespace AND key = e.key AND token = e.token AND final AND expires > ending;
    END LOOP;
END $$;

-- Keeps entries, final or not, for at least a lifetime. One that has expired stays so.
CREATE FUNCTION aqworker.prolong_entries(namespace text, keys bytea[], ttl float8)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    ending timestamptz := aqworker.expiry(moment, ttl);
    wanted bytea;
BEGIN
    FOR wanted IN SELECT unnest(keys) ORDER BY 1 LOOP
        UPDATE aqworker.entries SET expires = ending
        WHERE ns = namespace AND key = wanted AND expires > moment AND expires < ending;
    END LOOP;
END $$;

-- Replaces the bodies of final entries. A later job that has taken an id is left alone.
CREATE FUNCTION aqworker.overwrite_entries(
    namespace text, keys bytea[], tokens text[], bodies bytea[]
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    e record;
BEGIN
    FOR e IN SELECT * FROM unnest(keys, tokens, bodies) AS e (key, token, body) ORDER BY key LOOP
        UPDATE aqworker.entries SET body = e.body
        WHERE ns = namespace AND key = e.key AND token = e.token AND final;
    END LOOP;
END $$;

-- Each queue's unfinished jobs that have a chosen id or a unique key.
CREATE TABLE aqworker.listed_claims (
    expires timestamptz NOT NULL,
    ns      text COLLATE "C" NOT NULL,
    queue   bytea NOT NULL,
    name    bytea NOT NULL,  -- the token, a colon and the id
    PRIMARY KEY (ns, queue, name)
);
CREATE INDEX listed_claims_expiry ON aqworker.listed_claims (expires);

-- Lists and unlists claims. One function does both, so that a claim's changes keep their order.
CREATE FUNCTION aqworker.change_listings(
    namespace text, queues bytea[], names bytea[], ttls float8[], listed boolean[]
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    c record;
BEGIN
    FOR c IN
        SELECT * FROM unnest(queues, names, ttls, listed)
            WITH ORDINALITY AS c (queue, name, ttl, is_listed, place)
        ORDER BY queue, name, place
    LOOP
        IF NOT c.is_listed THEN
            DELETE FROM aqworker.listed_claims
            WHERE ns = namespace AND queue = c.queue AND name = c.name;
        ELSE
            INSERT INTO aqworker.listed_claims AS old (ns, queue, name, expires)
            VALUES (namespace, c.queue, c.name, aqworker.expiry(clock_timestamp(), c.ttl))
            ON CONFLICT (ns, queue, name)
            DO UPDATE SET expires = greatest(old.expires, excluded.expires);
        END IF;
    END LOOP;
END $$;

-- A key can be longer than an index entry may be, because it can hold a stamp's value.
CREATE TABLE aqworker.revocations (
    expires timestamptz NOT NULL,
    ns      text COLLATE "C" NOT NULL,
    digest  bytea GENERATED ALWAYS AS (sha256(key)) STORED,
    key     bytea NOT NULL,
    PRIMARY KEY (ns, digest)
);
CREATE INDEX revocations_expiry ON aqworker.revocations (expires);

-- Adds revocations, or lengthens their lives. The keys are distinct.
CREATE FUNCTION aqworker.revoke(namespace text, keys bytea[], ttls float8[])
RETURNS void LANGUAGE sql AS $$
    INSERT INTO aqworker.revocations AS old (ns, key, expires)
    SELECT namespace, key, aqworker.expiry(clock_timestamp(), ttl)
    FROM unnest(keys, ttls) AS r (key, ttl) ORDER BY key
    ON CONFLICT (ns, digest) DO UPDATE SET expires = greatest(old.expires, excluded.expires)
$$;

-- Shortens the lives of revocations, and adds none.
CREATE FUNCTION aqworker.let_lapse(namespace text, keys bytea[], ttl float8)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    ending timestamptz := aqworker.expiry(clock_timestamp(), ttl);
    wanted bytea;
BEGIN
    FOR wanted IN SELECT unnest(keys) ORDER BY 1 LOOP
        -- Comparing the difference keeps the planner from the index of expiries.
        UPDATE aqworker.revocations SET expires = ending
        WHERE ns = namespace AND digest = sha256(wanted) AND expires - ending > interval '0';
    END LOOP;
END $$;

CREATE FUNCTION aqworker.revoked_among(namespace text, keys bytea[])
RETURNS SETOF bytea LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY SELECT wanted FROM unnest(keys) AS wanted
    WHERE clock_timestamp() < (
        SELECT expires FROM aqworker.revocations WHERE ns = namespace AND digest = sha256(wanted)
    );
END $$;
