-- Reading a queue's messages for operators. Nothing here writes or locks.

-- Returns the numbers, from 1, of the lanes that may have messages.
CREATE FUNCTION aqworker.occupied_lanes(namespace text, queues text[], tracks text[])
RETURNS SETOF bigint LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
    SELECT lane.number FROM unnest(queues, tracks) WITH ORDINALITY AS lane (queue, track, number)
    WHERE (
        SELECT m.due FROM aqworker.messages m
        WHERE m.ns = namespace AND m.queue = lane.queue AND m.track = lane.track AND m.owner IS NULL
        ORDER BY m.due DESC LIMIT 1
    ) IS NOT NULL OR lane.queue || ' ' || lane.track = ANY (ARRAY(
        SELECT DISTINCT m.queue || ' ' || m.track FROM aqworker.messages m
        WHERE m.owner IS NOT NULL AND m.ns = namespace
    ))
$$;

-- Returns a page of a lane's ready and held messages, from a time and an id backwards.
CREATE FUNCTION aqworker.scan_due(
    namespace text, in_queue text, its_track text, start float8, first_id bigint,
    most integer, max_bytes bigint
) RETURNS TABLE (moment float8, serial bigint, message bytea, standing text)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    FOR moment, serial, standing IN
        SELECT date_part('epoch', due), id, kind FROM (
            (
                SELECT due, id, 'ready' AS kind FROM aqworker.messages
                WHERE ns = namespace AND queue = in_queue AND track = its_track AND owner IS NULL
                  AND (due, id) <= (least(to_timestamp(start), statement_timestamp()), CASE
                      WHEN to_timestamp(start) > statement_timestamp() THEN 0 ELSE first_id END)
                ORDER BY due DESC, id DESC LIMIT most
            ) UNION ALL
            SELECT due, id, 'held' FROM aqworker.messages
            WHERE owner IS NOT NULL AND ns = namespace AND queue = in_queue AND track = its_track
              AND (due, id) <= (to_timestamp(start), first_id)
        ) AS found ORDER BY due DESC, id DESC LIMIT most
    LOOP
        message := (SELECT body FROM aqworker.messages WHERE id = serial);
        RETURN NEXT;
        max_bytes := max_bytes - octet_length(message);
        EXIT WHEN max_bytes <= 0;
    END LOOP;
END $$;

-- Returns a page of a lane's delayed messages, from a time and an id onwards.
CREATE FUNCTION aqworker.scan_delayed(
    namespace text, in_queue text, its_track text, start float8, first_id bigint,
    most integer, max_bytes bigint
) RETURNS TABLE (moment float8, serial bigint, message bytea, standing text)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    FOR moment, serial, message, standing IN
        SELECT date_part('epoch', due), id, body, 'delayed' FROM aqworker.messages
        WHERE ns = namespace AND queue = in_queue AND track = its_track AND owner IS NULL
          AND (due, id) >= (greatest(to_timestamp(start), statement_timestamp()), CASE
              WHEN to_timestamp(start) < statement_timestamp() THEN 0 ELSE first_id END)
        ORDER BY due, id LIMIT most
    LOOP
        RETURN NEXT;
        max_bytes := max_bytes - octet_length(message);
        EXIT WHEN max_bytes <= 0;
    END LOOP;
END $$;

-- Returns the first waiting message of each of a queue's lanes, and the first delayed one.
CREATE FUNCTION aqworker.lane_heads(namespace text, in_queue text, tracks text[])
RETURNS SETOF bytea LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
    SELECT head.body
    FROM unnest(tracks) AS lane (track),
         unnest(ARRAY['-infinity', statement_timestamp()]) AS start (due), LATERAL (
        SELECT m.body FROM aqworker.messages m
        WHERE m.ns = namespace AND m.queue = in_queue AND m.track = lane.track AND m.owner IS NULL
          AND m.due > start.due
        ORDER BY m.due LIMIT 1
    ) AS head
$$;
