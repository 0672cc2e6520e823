-- Schedules that an application's transaction has saved or deleted, until the store has the change.
CREATE TABLE aqworker.schedule_changes (
    number bigint GENERATED ALWAYS AS IDENTITY,
    saved  bigint NOT NULL,
    first  bigint NOT NULL,
    id     text COLLATE "C" PRIMARY KEY,
    ns     text COLLATE "C" NOT NULL,
    name   bytea NOT NULL,
    body   bytea NOT NULL  -- empty for a deletion
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX schedule_changes_order ON aqworker.schedule_changes (ns, number);

-- Like aqworker.enqueue, it runs in the application's transaction and only inserts a row of its own.
CREATE FUNCTION aqworker.stage_schedule_change(request text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    given jsonb := request;
BEGIN
    IF CAST(given -> 'version' AS integer) <> (SELECT max(version) FROM aqworker.migrations) THEN
        RETURN 'another version';
    END IF;
    INSERT INTO aqworker.schedule_changes (saved, first, id, ns, name, body)
    SELECT coalesce(c.at, 0), coalesce(c.first, 0), c.id, c.ns,
           decode(c.name, 'base64'), decode(coalesce(c.body, ''), 'base64')
    FROM jsonb_to_record(given) AS c (at bigint, first bigint, id text, ns text, name text, body text);
    RETURN 'ok';
END $$;

-- Returns the oldest changes, until their bodies fill `room`.
CREATE FUNCTION aqworker.staged_schedule_changes(namespace text, most integer, room bigint)
RETURNS TABLE (name bytea, body bytea, saved bigint, first bigint, id text) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    FOR name, body, saved, first, id IN
        SELECT c.name, c.body, c.saved, c.first, c.id FROM aqworker.schedule_changes AS c
        WHERE c.ns = namespace ORDER BY c.number LIMIT most
    LOOP
        RETURN NEXT;
        room := room - length(body);
        EXIT WHEN room <= 0;
    END LOOP;
END $$;

CREATE FUNCTION aqworker.remove_schedule_changes(namespace text, ids text[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM aqworker.lock_keys('schedules', namespace, ARRAY['']);
    DELETE FROM aqworker.schedule_changes WHERE id = ANY (ids);
END $$;
