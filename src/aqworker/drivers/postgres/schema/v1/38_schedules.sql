-- Saved schedules. Times are Unix ms, by the clocks of the application's hosts.
CREATE TABLE aqworker.schedules (
    next        bigint NOT NULL,  -- every tick before it has been sent or skipped
    due         bigint NOT NULL,  -- when a scheduler is to look at it
    last        bigint NOT NULL,  -- the last tick that was sent, or 0
    ns          text COLLATE "C" NOT NULL,
    name        bytea NOT NULL,
    fingerprint text COLLATE "C" NOT NULL,
    body        bytea NOT NULL,
    PRIMARY KEY (ns, name)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX schedules_due ON aqworker.schedules (ns, due);

-- The two functions that write take turns, since they lock rows in no fixed order.

-- Saves and deletes schedules, in order. Says of each change whether it made a difference.
CREATE FUNCTION aqworker.change_schedules(
    namespace text, names bytea[], bodies bytea[], ats bigint[], firsts bigint[], ids text[],
    fingerprints text[], memory float8
) RETURNS SETOF boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    c record;
BEGIN
    PERFORM aqworker.lock_keys('schedules', namespace, ARRAY['']);
    FOR c IN
        SELECT * FROM unnest(names, bodies, ats, firsts, ids, fingerprints)
            AS given (name, body, saved, first, id, fingerprint)
    LOOP
        IF c.id <> '' THEN
            IF NOT aqworker.raise_serial(namespace, convert_to('change ' || c.id, 'UTF8'), 1, memory)
            THEN
                RETURN NEXT false;
                CONTINUE;
            END IF;
        END IF;
        IF c.body = '' THEN
            DELETE FROM aqworker.schedules WHERE ns = namespace AND name = c.name;
        ELSE
            INSERT INTO aqworker.schedules AS s
            VALUES (c.first, c.first, 0, namespace, c.name, c.fingerprint, c.body)
            ON CONFLICT (ns, name) DO UPDATE SET
                fingerprint = c.fingerprint,
                body = c.body,
                next = CASE WHEN s.next <= c.saved THEN s.next ELSE c.first END,
                due = CASE WHEN s.next <= c.saved THEN s.next ELSE c.first END
            WHERE s.fingerprint <> c.fingerprint;
        END IF;
        RETURN NEXT FOUND;
    END LOOP;
END $$;

-- Gives new positions to the schedules that are still as they were read.
CREATE FUNCTION aqworker.advance_schedules(
    namespace text, names bytea[], fingerprints text[], befores bigint[],
    nexts bigint[], dues bigint[], lasts bigint[]
) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    m record;
BEGIN
    PERFORM aqworker.lock_keys('schedules', namespace, ARRAY['']);
    FOR m IN
        SELECT * FROM unnest(names, fingerprints, befores, nexts, dues, lasts)
            AS given (name, fingerprint, was, next, due, last)
    LOOP
        UPDATE aqworker.schedules AS s SET next = m.next, due = m.due, last = m.last
        WHERE s.ns = namespace AND s.name = m.name
          AND s.fingerprint = m.fingerprint AND s.next = m.was;
    END LOOP;
END $$;

CREATE FUNCTION aqworker.upcoming_schedules(namespace text, until bigint, most bigint)
RETURNS TABLE (name bytea, due bigint) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT s.name, s.due FROM aqworker.schedules AS s
    WHERE s.ns = namespace AND s.due <= coalesce(until, 9223372036854775807)
    ORDER BY s.due LIMIT most;
END $$;

CREATE FUNCTION aqworker.schedule_names(namespace text, after bytea, most bigint)
RETURNS TABLE (name bytea) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT s.name FROM aqworker.schedules AS s
    WHERE s.ns = namespace AND s.name > after ORDER BY s.name LIMIT most;
END $$;

-- Returns a row for each of the first names, until the bodies fill `room`. It is NULL if not saved.
CREATE FUNCTION aqworker.read_schedules(namespace text, names bytea[], room bigint)
RETURNS TABLE (body bytea, next bigint, due bigint, last bigint) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    wanted bytea;
BEGIN
    FOREACH wanted IN ARRAY names LOOP
        SELECT s.body, s.next, s.due, s.last INTO body, next, due, last
        FROM aqworker.schedules AS s WHERE s.ns = namespace AND s.name = wanted;
        RETURN NEXT;
        room := room - coalesce(length(body), 0);
        EXIT WHEN room <= 0;
    END LOOP;
END $$;
