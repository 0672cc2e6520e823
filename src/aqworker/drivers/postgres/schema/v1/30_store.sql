-- Jobs' records, and whatever else the store keeps under an id. A row that has expired counts as
-- absent, whether or not it has been swept.
--
-- A job's result replaces its PENDING record in place (a HOT update), and touches no index. For
-- that, half of each page is left free, and the sweeper's index is on `sweep_at`, not on `expires`.
CREATE TABLE aqworker.entries (
    expires  timestamptz NOT NULL,
    sweep_at timestamptz NOT NULL,
    step     bigint NOT NULL,
    final    boolean NOT NULL,
    ns       text COLLATE "C" NOT NULL,
    key      bytea NOT NULL,  -- the space and the id, in UTF-8
    token    text COLLATE "C" NOT NULL,
    body     bytea NOT NULL,
    PRIMARY KEY (ns, key)
) WITH (fillfactor = 50);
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

-- Adds unfinished entries whose ids are new. It reads and locks no other row, so it cannot make an
-- application's transaction wait or fail, at any isolation level.
CREATE FUNCTION aqworker.insert_entries(
    ns text, keys bytea[], tokens text[], steps bigint[], ttls float8[], bodies bytea[]
) RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    INSERT INTO aqworker.entries (ns, key, token, step, final, expires, sweep_at, body)
    SELECT insert_entries.ns, e.key, e.token, e.step, false,
           aqworker.expiry(moment, e.ttl), aqworker.sweep_time(moment, e.ttl), e.body
    FROM unnest(keys, tokens, steps, ttls, bodies) AS e (key, token, step, ttl, body);
END $$;

-- Stores entries, as if one after another. A final entry never changes, a job never goes back a
-- step, and no job overwrites another. Like every function here, it locks entries in key order.
CREATE FUNCTION aqworker.write(
    namespace text, keys bytea[], tokens text[], steps bigint[], finals boolean[], ttls float8[],
    bodies bytea[]
) RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    IF cardinality(keys) > 1 THEN
        -- One INSERT cannot change a row twice.
        IF (SELECT count(DISTINCT key) FROM unnest(keys) AS key) < cardinality(keys) THEN
            PERFORM aqworker.write(
                namespace, ARRAY[e.key], ARRAY[e.token], ARRAY[e.step], ARRAY[e.final],
                ARRAY[e.ttl], ARRAY[e.body]
            )
            FROM unnest(keys, tokens, steps, finals, ttls, bodies)
                WITH ORDINALITY AS e (key, token, step, final, ttl, body, place)
            ORDER BY e.key, e.place;
            RETURN;
        END IF;
    END IF;

    INSERT INTO aqworker.entries AS old (ns, key, token, step, final, expires, sweep_at, body)
    SELECT namespace, e.key, e.token, e.step, e.final,
           aqworker.expiry(moment, e.ttl), aqworker.sweep_time(moment, e.ttl), e.body
    FROM unnest(keys, tokens, steps, finals, ttls, bodies) AS e (key, token, step, final, ttl, body)
    ORDER BY e.key
    ON CONFLICT (ns, key) DO UPDATE
    SET token = excluded.token, step = excluded.step, final = excluded.final, body = excluded.body,
        expires = excluded.expires, sweep_at = least(old.sweep_at, excluded.sweep_at)
    WHERE old.expires <= moment
       OR old.token = excluded.token AND NOT old.final
          AND (excluded.final OR excluded.step >= old.step);
END $$;
