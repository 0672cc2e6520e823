-- Reading keyed jobs for operators. Nothing here writes or locks.

CREATE INDEX keyed_jobs_by_time ON aqworker.keyed_jobs (ns, queue, due, place)
    WHERE job IS NOT NULL AND body IS NOT NULL;

-- What an operator is told of a job's stage. See MessageState in drivers/scans.py.
CREATE FUNCTION aqworker.standing(stage aqworker.stage, due float8) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN stage IN ('held', 'ready') THEN stage::text
        WHEN due > date_part('epoch', statement_timestamp()) THEN 'delayed'
        WHEN stage = 'behind' THEN 'behind'
        ELSE 'ready'
    END
$$;

-- Returns a page of a queue's jobs from a time and a place: back through those that are due, or
-- else forward through the rest.
CREATE FUNCTION aqworker.scan_keyed(
    namespace text, in_queue text, goes_back boolean, first_due float8, first_place bigint,
    most integer, max_bytes bigint
) RETURNS TABLE (moment float8, serial bigint, message bytea, standing text, merged_into bytea)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    present float8 := date_part('epoch', statement_timestamp());
    j aqworker.keyed_jobs;
BEGIN
    IF goes_back = (first_due > present) THEN
        first_due := present;
        first_place := 0;
    END IF;
    FOR j IN (
        SELECT * FROM aqworker.keyed_jobs
        WHERE goes_back AND job IS NOT NULL AND body IS NOT NULL AND ns = namespace
          AND queue = in_queue AND (due, place) <= (first_due, first_place)
        ORDER BY due DESC, place DESC LIMIT most
    ) UNION ALL (
        SELECT * FROM aqworker.keyed_jobs
        WHERE NOT goes_back AND job IS NOT NULL AND body IS NOT NULL AND ns = namespace
          AND queue = in_queue AND (due, place) >= (first_due, first_place)
        ORDER BY due, place LIMIT most
    ) LOOP
        moment := j.due;
        serial := j.place;
        message := aqworker.body_of(j.body);
        standing := aqworker.standing(j.stage, j.due);
        merged_into := CASE WHEN j.merged THEN j.job END;
        RETURN NEXT;
        max_bytes := max_bytes - j.size;
        EXIT WHEN max_bytes <= 0;
    END LOOP;
END $$;

-- Returns the Holdups of a page of a queue's due jobs, from just after a time and a place. A full
-- page also returns its last time and place.
CREATE FUNCTION aqworker.keyed_holdups(
    namespace text, in_queue text, INOUT after_due float8, INOUT after_place bigint, most integer,
    OUT fell_due bigint, OUT behind bigint, OUT limited bigint, OUT oldest_age float8
) LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET enable_nestloop = off AS $$
    SELECT max(due) FILTER (WHERE nth = most), max(place) FILTER (WHERE nth = most),
           count(*) FILTER (WHERE stage = 'delayed'), count(*) FILTER (WHERE stage = 'behind'),
           count(turned_away.id),
           date_part('epoch', statement_timestamp()) - min(due) FILTER (WHERE stage <> 'held')
    FROM (
        SELECT due, place, stage, tier, row_number() OVER (ORDER BY due, place) AS nth
        FROM aqworker.keyed_jobs
        WHERE job IS NOT NULL AND body IS NOT NULL AND ns = namespace AND queue = in_queue
          AND (due, place) > (after_due, after_place)
          AND due <= date_part('epoch', statement_timestamp())
        ORDER BY due, place LIMIT most
    ) AS page LEFT JOIN (
        SELECT (unnest(tiers)).id FROM aqworker.keyed_lines
        WHERE ns = namespace AND queue = in_queue AND due IS NOT NULL AND gate IS NOT NULL
    ) AS turned_away ON turned_away.id = page.tier
$$;

-- Returns the keys of up to `most` held jobs, and of up to `most` others. Places are scattered by
-- the golden ratio to choose one in so many of those, so that keys which are put in turn are all met.
CREATE FUNCTION aqworker.sample_keyed(namespace text, in_queue text, one_in bigint, most integer)
RETURNS TABLE (
    due float8, place bigint, standing text, task text, limit_key text, fair_key text, sequence text
) LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
    SELECT due, place, aqworker.standing(stage, due), task, limit_key, fair_key, sequence FROM ((
        SELECT * FROM aqworker.keyed_jobs
        WHERE owner IS NOT NULL AND ns IS NOT DISTINCT FROM namespace AND queue = in_queue
        ORDER BY owner LIMIT most
    ) UNION ALL (
        SELECT * FROM aqworker.keyed_jobs
        WHERE job IS NOT NULL AND body IS NOT NULL AND ns = namespace AND queue = in_queue
          AND stage <> 'held' AND place % 2147483648 * 2654435761 % 4294967296 < 4294967296 / one_in
        ORDER BY due, place LIMIT most
    )) AS chosen
$$;
