-- Limits on rates. `start` is the next free start, and `booked` the end of the bookings, in Unix
-- seconds. As with a gate, each change gives a pace a higher version.
CREATE TABLE aqworker.paces (
    version bigint GENERATED ALWAYS AS IDENTITY,
    start   float8 NOT NULL,
    booked  float8 NOT NULL,
    expires timestamptz NOT NULL,
    ns      text COLLATE "C" NOT NULL,
    key     text COLLATE "C" NOT NULL,
    PRIMARY KEY (ns, key, version)
);
CREATE INDEX paces_expiry ON aqworker.paces (expires);

-- Takes the next start under each key, or books a later one. Starts that are taken are at least an
-- interval apart.
CREATE FUNCTION aqworker.take_turns(
    namespace text, keys text[], intervals float8[], waited boolean[], soon float8[]
) RETURNS TABLE (taken boolean, delay float8) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    t record;
    pace aqworker.paces;
    moment float8;
    turn float8;
BEGIN
    PERFORM aqworker.lock_keys('paces', namespace, keys);
    FOR t IN SELECT * FROM unnest(keys, intervals, waited, soon) AS t (key, gap, waited, soon) LOOP
        DELETE FROM aqworker.paces WHERE ctid = (
            SELECT ctid FROM aqworker.paces WHERE ns = namespace AND key = t.key
            ORDER BY version DESC LIMIT 1
        ) RETURNING * INTO pace;
        moment := date_part('epoch', clock_timestamp());
        IF NOT FOUND OR moment - pace.start > 2 * t.gap + 1 THEN
            pace.booked := 0;
        END IF;

        turn := greatest(pace.start, moment);
        taken := turn - moment <= t.soon AND (t.waited OR pace.booked - moment <= t.soon);
        IF taken THEN
            pace.start := turn + t.gap;
        ELSE
            turn := greatest(pace.booked, turn);
            pace.booked := turn + t.gap;
        END IF;
        delay := turn - moment;

        INSERT INTO aqworker.paces (ns, key, start, booked, expires)
        VALUES (namespace, t.key, pace.start, pace.booked,
                aqworker.expiry(clock_timestamp(), pace.start - moment + 2 * t.gap + 1));
        RETURN NEXT;
    END LOOP;
END $$;

CREATE FUNCTION aqworker.forget_turns(namespace text, keys text[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    pace_key text;
BEGIN
    PERFORM aqworker.lock_keys('paces', namespace, keys);
    FOREACH pace_key IN ARRAY keys LOOP
        UPDATE aqworker.paces SET booked = 0 WHERE ns = namespace AND key = pace_key;
    END LOOP;
END $$;
