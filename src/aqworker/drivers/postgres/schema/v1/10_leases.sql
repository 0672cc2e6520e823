-- One row for each consumer, holder of keyed jobs and member of a roster. A row is never updated:
-- a lease lasts for `duration` after its process last renewed its pulse.
CREATE TABLE aqworker.leases (
    owner    text COLLATE "C" PRIMARY KEY,
    ns       text COLLATE "C" NOT NULL,
    process  text COLLATE "C" NOT NULL,
    duration interval NOT NULL,
    topic    text COLLATE "C",
    name     text
);
CREATE INDEX leases_by_ns ON aqworker.leases (ns, process);

-- One row for each process that has a lease, changed only under `lock_process`.
-- An old snapshot keeps every version of a row. Each renewal raises `beat`, so the live version is
-- the first that the index yields. A unique index on `process` would have to visit them all.
CREATE TABLE aqworker.pulses (
    process        text COLLATE "C" NOT NULL,
    beat           bigint NOT NULL,
    renewed        timestamptz NOT NULL,
    steady_since   timestamptz NOT NULL,  -- since when renewals have come with no long gap
    grace          interval NOT NULL,     -- how long the process has to replace a lost session
    session        integer,               -- the pid of its server process; NULL behind a pooler
    session_since  timestamptz NOT NULL,
    server_started timestamptz NOT NULL,
    missed         timestamptz            -- when another process first found the session gone
);
CREATE INDEX pulses_latest ON aqworker.pulses (process, beat DESC);

-- Locks are taken in this order: a process, its owners, and then rows of other tables.
CREATE FUNCTION aqworker.lock_process(process_id text) RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(hashtext('aqworker.process'), hashtext(process_id))
$$;

-- Whether an owner has its lease. If so, the lease cannot end before this transaction does.
-- So nothing that was taken after this check is ever held without a lease.
CREATE FUNCTION aqworker.has_lease(owner_id text) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtext('aqworker.lease'), hashtext(owner_id));
    RETURN EXISTS (SELECT FROM aqworker.leases WHERE owner = owner_id);
END $$;

-- It is inlined into its callers, whose settings keep it on the index.
CREATE FUNCTION aqworker.pulse_of(process_id text) RETURNS SETOF aqworker.pulses
LANGUAGE sql STABLE AS $$
    SELECT * FROM aqworker.pulses WHERE process = process_id ORDER BY beat DESC LIMIT 1
$$;

-- Renews all of a process's leases, if that is due or its session has changed. Returns the owners
-- that have a lease. It creates nothing, so a late call cannot bring back a lease that has ended.
CREATE FUNCTION aqworker.pulse(
    namespace text, process_id text, is_due boolean, is_direct boolean, steady interval
) RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    own_session integer := CASE WHEN is_direct THEN pg_backend_pid() END;
    last aqworker.pulses;
    is_same boolean;
    moment timestamptz;
BEGIN
    PERFORM aqworker.lock_process(process_id);
    moment := clock_timestamp();
    SELECT * INTO last FROM aqworker.pulse_of(process_id);
    IF NOT FOUND THEN
        RETURN '{}';
    END IF;
    is_same := last.session IS NOT DISTINCT FROM own_session
        AND last.server_started = pg_postmaster_start_time();
    -- A renewal may have fallen due while this call waited in a pooler's queue.
    IF is_due OR NOT is_same OR moment > last.renewed + steady / 2 THEN
        -- After a crash everyone has time to renew, so a renewal waits for no disk or standby.
        SET LOCAL synchronous_commit = off;
        UPDATE aqworker.pulses SET
            beat = beat + 1,
            renewed = moment,
            steady_since = CASE
                WHEN moment BETWEEN renewed AND renewed + steady THEN steady_since ELSE moment END,
            session = own_session,
            session_since = CASE WHEN is_same THEN session_since ELSE moment END,
            server_started = pg_postmaster_start_time(),
            missed = NULL
        WHERE process = process_id AND beat = last.beat;
    END IF;
    RETURN ARRAY(SELECT owner FROM aqworker.leases WHERE ns = namespace AND process = process_id);
END $$;

-- Adds a lease, which lasts for its whole duration from now. Safe to repeat.
CREATE FUNCTION aqworker.take_lease(
    namespace text, process_id text, its_grace interval,
    owner_id text, its_topic text, its_name text, its_duration interval
) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    last_beat bigint;
    moment timestamptz;
BEGIN
    PERFORM aqworker.lock_process(process_id);
    moment := clock_timestamp();
    SELECT beat INTO last_beat FROM aqworker.pulse_of(process_id);
    IF FOUND THEN
        UPDATE aqworker.pulses SET beat = beat + 1, renewed = moment, steady_since = moment
        WHERE process = process_id AND beat = last_beat;
    ELSE
        -- By the clock, to be above the dead versions from before an eviction.
        last_beat := extract(epoch FROM moment) * 1000;
        INSERT INTO aqworker.pulses
        VALUES (process_id, last_beat, moment, moment, its_grace,
                NULL, moment, pg_postmaster_start_time());
    END IF;
    INSERT INTO aqworker.leases
    VALUES (owner_id, namespace, process_id, its_duration, its_topic, its_name)
    ON CONFLICT DO NOTHING;
END $$;

-- Ends some leases of a process, and frees what they covered.
CREATE FUNCTION aqworker.end_leases(namespace text, process_id text, owners text[], crashed boolean)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    all_owners text[];
    last_beat bigint;
BEGIN
    PERFORM aqworker.lock_process(process_id);
    all_owners :=
        ARRAY(SELECT owner FROM aqworker.leases WHERE ns = namespace AND process = process_id);
    PERFORM pg_advisory_xact_lock(hashtext('aqworker.lease'), key)
    FROM (SELECT hashtext(owner) AS key FROM unnest(owners) AS owner ORDER BY key) AS keys;
    DELETE FROM aqworker.leases WHERE owner = ANY (owners);
    PERFORM aqworker.release_messages(owners, crashed);
    PERFORM aqworker.release_keyed(namespace, owners, crashed);
    IF all_owners <@ owners THEN
        SELECT beat INTO last_beat FROM aqworker.pulse_of(process_id);
        DELETE FROM aqworker.pulses WHERE process = process_id AND beat = last_beat;
    END IF;
END $$;

-- Ends all the leases of a process that has crashed.
CREATE FUNCTION aqworker.end_process(namespace text, process_id text)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    PERFORM aqworker.lock_process(process_id);
    PERFORM aqworker.end_leases(namespace, process_id, ARRAY(
        SELECT owner FROM aqworker.leases WHERE ns = namespace AND process = process_id
    ), true);
END $$;

-- The leases that one process, the judge, finds to be in trouble.
-- After an outage every lease has run out and every session is gone. So a lease is over only if the
-- judge has itself been in steady contact for a while, which lets the survivors renew first.
-- A session from before a restart or a failover proves nothing: its process may be unable to tell
-- that the server is back, and still be running keyed jobs.
CREATE FUNCTION aqworker.troubled_leases(namespace text, judge_id text, steady interval)
RETURNS TABLE (process text, owner text, is_over boolean, is_newly_missed boolean)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    PERFORM pg_stat_clear_snapshot();  -- or a session that began a moment ago could seem gone
    RETURN QUERY
    SELECT * FROM (
        SELECT
            lease.process,
            lease.owner,
            (other.renewed + lease.duration < moment AND judge.steady_since + steady <= moment)
                OR (other.missed IS NOT NULL AND other.grace
                    + greatest(other.missed, judge.steady_since, judge.session_since) <= moment),
            other.missed IS NULL
                AND other.session IS NOT NULL
                AND other.server_started = pg_postmaster_start_time()
                AND other.session NOT IN (SELECT pid FROM pg_stat_get_activity(NULL))
        FROM aqworker.pulse_of(judge_id) AS judge,
            aqworker.leases AS lease,
            aqworker.pulse_of(lease.process) AS other
        WHERE moment BETWEEN judge.renewed AND judge.renewed + steady
            AND lease.ns = namespace AND lease.process <> judge_id
    ) AS found (process, owner, is_over, is_newly_missed)
    WHERE found.is_over OR found.is_newly_missed;
END $$;

-- Judges a process again under its lock, so that a renewal which came in between saves it.
-- It soon gives up on a lock, so that one stuck process does not delay the eviction of others.
CREATE FUNCTION aqworker.evict(namespace text, judge_id text, steady interval, process_id text)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET lock_timeout = 500 AS $$
DECLARE
    ended text[];
    is_missed boolean;
    last_beat bigint;
BEGIN
    PERFORM aqworker.lock_process(process_id);
    SELECT array_agg(owner) FILTER (WHERE is_over), bool_or(is_newly_missed)
    INTO ended, is_missed
    FROM aqworker.troubled_leases(namespace, judge_id, steady) WHERE process = process_id;
    IF is_missed THEN
        SELECT beat INTO last_beat FROM aqworker.pulse_of(process_id);
        UPDATE aqworker.pulses SET missed = clock_timestamp()
        WHERE process = process_id AND beat = last_beat;
    END IF;
    IF ended IS NOT NULL THEN
        PERFORM aqworker.end_leases(namespace, process_id, ended, true);
    END IF;
END $$;

-- The members of a roster whose leases have not run out.
CREATE FUNCTION aqworker.members(namespace text, its_topic text)
RETURNS TABLE (owner text, name text)
LANGUAGE sql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    SELECT owner, name FROM aqworker.leases AS lease, aqworker.pulse_of(lease.process) AS pulse
    WHERE ns = namespace AND topic = its_topic
      AND renewed + duration > clock_timestamp() AND missed IS NULL
$$;
