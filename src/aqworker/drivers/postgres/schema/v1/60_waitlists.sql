-- Keyed jobs. drivers/waitlists.py has the model, and the files that follow have the changes.
--
-- One lock for each namespace guards these tables. It is taken after a lease's, and before any row.
-- Only the functions that clients call have planner settings, and their helpers inherit them.
-- Times are Unix seconds, and `moment` is when the statement got the lock.
--
-- An old snapshot keeps every row that has passed through, so no search may step over those rows:
--   * Each change gives a line or a gate a higher version, so its live row is found first.
--   * A line notes where its live jobs begin, and a worker where the live due times do.
--   * Only finding nothing under a key visits all its dead rows. So a line, a gate or a sequence
--     that falls idle is left to the sweeper, and one in steady use is always found.

CREATE SEQUENCE aqworker.keyed_numbers;

CREATE TYPE aqworker.stage AS ENUM (
    'behind',   -- another job of its sequence
    'delayed',
    'ready',    -- in its line
    'held',
    'aside',    -- first in its sequence, with no message
    'ended'     -- no job, but the mark of an idle sequence
);

-- One turn of a job: its message, and where it waits.
CREATE TYPE aqworker.turn AS (
    turn bigint, due float8, body bigint, size integer, priority integer,
    queue text, track text, task text, limit_key text, fair_key text, sequence text
);

-- Kept apart, so that a job's changes do not copy its message.
CREATE TABLE aqworker.keyed_bodies (
    id   bigint PRIMARY KEY,
    body bytea NOT NULL,
    job  bytea,              -- these two are set if its turn has tags
    tags text[] COLLATE "C"  -- each after the namespace and a space
);
CREATE INDEX keyed_bodies_tagged ON aqworker.keyed_bodies USING gin (tags) WITH (fastupdate = off)
    WHERE tags IS NOT NULL;

CREATE TABLE aqworker.keyed_jobs (
    place     bigint NOT NULL,  -- rises in the order of putting
    turn      bigint NOT NULL,
    due       float8 NOT NULL,
    body      bigint,
    deadline  float8,           -- set while later jobs may be merged into it
    tier      bigint,           -- these two are set while it is ready
    round     bigint,
    number    bigint,           -- these, with `owner` and `gate`, while it is held
    start     float8,
    booked    float8,           -- the gate's next start after its own
    expires   timestamptz,
    nth       integer,          -- its position among the jobs that one request took
    size      integer NOT NULL,
    priority  integer NOT NULL,
    crashes   integer NOT NULL,
    stage     aqworker.stage NOT NULL,
    started   boolean NOT NULL,
    merged    boolean NOT NULL,
    job       bytea,
    ns        text COLLATE "C" NOT NULL,
    queue     text COLLATE "C" NOT NULL,
    track     text COLLATE "C" NOT NULL,
    task      text COLLATE "C" NOT NULL,
    limit_key text COLLATE "C" NOT NULL,
    fair_key  text COLLATE "C" NOT NULL,
    sequence  text COLLATE "C" NOT NULL,
    owner     text COLLATE "C",
    gate      text COLLATE "C",
    next      aqworker.turn,    -- a turn that was put while it was held
    PRIMARY KEY (ns, queue, sequence, place)
);
-- Statistics mean nothing here, so each search is written to suit one index only.
CREATE INDEX keyed_jobs_by_name ON aqworker.keyed_jobs (job) WHERE job IS NOT NULL;
CREATE INDEX keyed_jobs_delayed ON aqworker.keyed_jobs (ns, queue, due, place) WHERE stage = 'delayed';
CREATE INDEX keyed_jobs_ready ON aqworker.keyed_jobs (tier, round, place) WHERE stage = 'ready';
CREATE INDEX keyed_jobs_rounds ON aqworker.keyed_jobs (tier, fair_key, round) WHERE round > 0;
CREATE INDEX keyed_jobs_held ON aqworker.keyed_jobs (owner, number, nth) WHERE owner IS NOT NULL;
CREATE INDEX keyed_jobs_expiry ON aqworker.keyed_jobs (expires) WHERE expires IS NOT NULL;

-- The jobs of a line that have one priority, and are all ahead or all in rounds. It has the round
-- and the place of its first job. A tier ends with its last job, and its id is not used again.
CREATE TYPE aqworker.tier AS (rank bigint, id bigint, round bigint, place bigint);

CREATE TABLE aqworker.keyed_lines (
    version   bigint NOT NULL,
    due       float8,                    -- set while it has jobs
    expires   timestamptz,               -- and this while it has none
    ns        text COLLATE "C" NOT NULL,
    key       text COLLATE "C" NOT NULL,
    queue     text COLLATE "C" NOT NULL,
    track     text COLLATE "C" NOT NULL,
    task      text COLLATE "C" NOT NULL,
    limit_key text COLLATE "C" NOT NULL,
    gate      text COLLATE "C",          -- the one that has turned it away
    tiers     aqworker.tier[] NOT NULL,  -- by rank
    PRIMARY KEY (ns, key, version)
);
CREATE INDEX keyed_lines_due ON aqworker.keyed_lines (ns, queue, track, due, version)
    WHERE due IS NOT NULL;
CREATE INDEX keyed_lines_expiry ON aqworker.keyed_lines (expires) WHERE expires IS NOT NULL;

CREATE TABLE aqworker.keyed_gates (
    version    bigint NOT NULL,
    used       bigint NOT NULL,  -- how many of its jobs are held
    next_start float8 NOT NULL,
    shut_until float8 NOT NULL,
    kept_until float8,           -- how long it keeps its room for the first of `lines`
    expires    timestamptz,      -- set while it has no held jobs and no lines
    ns         text COLLATE "C" NOT NULL,
    key        text COLLATE "C" NOT NULL,
    lines      text[] NOT NULL,  -- the keys of those that it has turned away, in order
    PRIMARY KEY (ns, key, version)
);
CREATE INDEX keyed_gates_expiry ON aqworker.keyed_gates (expires) WHERE expires IS NOT NULL;

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['keyed_bodies', 'keyed_jobs', 'keyed_lines', 'keyed_gates'] LOOP
        EXECUTE 'ALTER TABLE aqworker.' || name || ' SET (autovacuum_vacuum_scale_factor = 0.01,'
            ' autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_delay = 0)';
    END LOOP;
END $$;

-- HORIZON and PATIENCE of drivers/waitlists.py.
CREATE FUNCTION aqworker.horizon() RETURNS float8 LANGUAGE sql IMMUTABLE AS $$ SELECT 0.05::float8 $$;
CREATE FUNCTION aqworker.longest_rest() RETURNS float8 LANGUAGE sql IMMUTABLE AS $$ SELECT 60::float8 $$;
CREATE FUNCTION aqworker.patience() RETURNS float8 LANGUAGE sql IMMUTABLE AS $$ SELECT 0.5::float8 $$;

-- Returns the moment. So no due time is ever set below a moment that another statement has seen.
CREATE FUNCTION aqworker.lock_waitlists(namespace text) RETURNS float8 LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('aqworker.waitlists'), hashtext(namespace));
    RETURN date_part('epoch', clock_timestamp());
END $$;

CREATE FUNCTION aqworker.try_waitlists_lock(namespace text) RETURNS boolean LANGUAGE sql AS $$
    SELECT pg_try_advisory_xact_lock(hashtext('aqworker.waitlists'), hashtext(namespace))
$$;

-- When the sweeper may delete a row that is idle from this time on.
CREATE FUNCTION aqworker.idle_expiry(since float8) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT to_timestamp(least(since, 1e11) + 1)
$$;

-- The queues whose next due time this transaction has brought nearer. The client rings for them.
CREATE FUNCTION aqworker.stirred_queues() RETURNS text[] LANGUAGE sql AS $$
    SELECT string_to_array(coalesce(current_setting('aqworker.stirred', true), ''), chr(10))
$$;

CREATE FUNCTION aqworker.stir(queue text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    queues text[] := aqworker.stirred_queues();
BEGIN
    IF queue <> ALL (queues) THEN
        PERFORM set_config('aqworker.stirred', array_to_string(queues || queue, chr(10)), true);
    END IF;
END $$;

-- It is inlined into its callers.
CREATE FUNCTION aqworker.keyed_job(namespace text, name bytea) RETURNS SETOF aqworker.keyed_jobs
LANGUAGE sql STABLE AS $$
    SELECT * FROM aqworker.keyed_jobs WHERE job = name AND ns IS NOT DISTINCT FROM namespace LIMIT 1
$$;

CREATE FUNCTION aqworker.body_of(body_id bigint) RETURNS bytea LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT body FROM aqworker.keyed_bodies WHERE id = body_id);
END $$;

-- Counts a page of a queue's jobs, from just after a sequence and a place. A full page returns its
-- last ones.
CREATE FUNCTION aqworker.count_keyed(
    namespace text, in_queue text, INOUT after_sequence text, INOUT after_place bigint,
    most integer, OUT ready bigint, OUT held bigint, OUT delayed bigint
) LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
    SELECT max(sequence) FILTER (WHERE nth = most), max(place) FILTER (WHERE nth = most),
           count(*) FILTER (WHERE stage = 'ready'), count(*) FILTER (WHERE stage = 'held'),
           count(*) FILTER (WHERE stage IN ('behind', 'delayed'))
    FROM (
        SELECT sequence, place, stage, row_number() OVER (ORDER BY sequence, place) AS nth
        FROM aqworker.keyed_jobs
        WHERE ns = namespace AND queue = in_queue
          AND (sequence, place) > (after_sequence, after_place)
        ORDER BY sequence, place LIMIT most
    ) AS page
$$;

-- Steps from each queue's name to the next.
CREATE FUNCTION aqworker.keyed_queues(namespace text) RETURNS SETOF text LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
    WITH RECURSIVE known (queue) AS (
        SELECT '' COLLATE "C"
        UNION ALL
        SELECT (
            SELECT j.queue FROM aqworker.keyed_jobs j
            WHERE j.ns = namespace AND j.queue > known.queue AND j.stage <> 'ended'
            ORDER BY j.queue LIMIT 1
        )
        FROM known WHERE known.queue IS NOT NULL
    )
    SELECT queue FROM known WHERE queue <> ''
$$;
