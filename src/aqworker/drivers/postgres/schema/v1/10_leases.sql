-- One row for each consumer, holder of permits and member of a roster. A row is never updated:
-- a lease lasts for `duration` after its process last renewed its pulse.
CREATE TABLE aqworker.leases (
    owner    text PRIMARY KEY,
    ns       text NOT NULL,
    process  text NOT NULL,
    duration interval NOT NULL,
    topic    text,
    name     text
);
CREATE INDEX leases_by_ns ON aqworker.leases (ns, process);

-- One row for each process that has a lease, changed only under `lock_process`.
-- An old snapshot keeps every version of a row. Each renewal raises `beat`, so the live version is
-- the first that the index yields. A unique index on `process` would have to visit them all.
CREATE TABLE aqworker.pulses (
    process        text NOT NULL,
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
CREATE FUNCTION aqworker.lock_process(_process text) RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(1634824304, hashtext(_process))
$$;

-- Whether an owner has its lease. If so, the lease cannot end before this transaction does.
-- So nothing that was taken after this check is ever held without a lease.
CREATE FUNCTION aqworker.has_lease(_owner text) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(1634824303, hashtext(_owner));
    RETURN EXISTS (SELECT FROM aqworker.leases WHERE owner = _owner);
END $$;

-- It is inlined into its callers, whose settings keep it on the index.
CREATE FUNCTION aqworker.pulse_of(_process text) RETURNS SETOF aqworker.pulses
LANGUAGE sql STABLE AS $$
    SELECT * FROM aqworker.pulses WHERE process = _process ORDER BY beat DESC LIMIT 1
$$;

-- Renews all of a process's leases, if that is due or its session has changed. Returns the owners
-- that have a lease. It creates nothing, so a late call cannot bring back a lease that has ended.
CREATE FUNCTION aqworker.pulse(
    _ns text, _process text, _is_due boolean, _is_direct boolean, _steady interval
) RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    _session integer := CASE WHEN _is_direct THEN pg_backend_pid() END;
    _last aqworker.pulses;
    _is_same boolean;
    _now timestamptz;
BEGIN
    PERFORM aqworker.lock_process(_process);
    _now := clock_timestamp();
    SELECT * INTO _last FROM aqworker.pulse_of(_process);
    IF NOT FOUND THEN
        RETURN '{}';
    END IF;
    _is_same := _last.session IS NOT DISTINCT FROM _session
        AND _last.server_started = pg_postmaster_start_time();
    -- A renewal may have fallen due while this call waited in a pooler's queue.
    IF _is_due OR NOT _is_same OR _now > _last.renewed + _steady / 2 THEN
        -- After a crash everyone has time to renew, so a renewal waits for no disk or standby.
        SET LOCAL synchronous_commit = off;
        UPDATE aqworker.pulses SET
            beat = beat + 1,
            renewed = _now,
            steady_since = CASE
                WHEN _now BETWEEN renewed AND renewed + _steady THEN steady_since ELSE _now END,
            session = _session,
            session_since = CASE WHEN _is_same THEN session_since ELSE _now END,
            server_started = pg_postmaster_start_time(),
            missed = NULL
        WHERE process = _process AND beat = _last.beat;
    END IF;
    RETURN ARRAY(SELECT owner FROM aqworker.leases WHERE ns = _ns AND process = _process);
END $$;

-- Adds a lease, which lasts for its whole duration from now. Safe to repeat.
CREATE FUNCTION aqworker.take_lease(
    _ns text, _process text, _grace interval,
    _owner text, _topic text, _name text, _duration interval
) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    _beat bigint;
    _now timestamptz;
BEGIN
    PERFORM aqworker.lock_process(_process);
    _now := clock_timestamp();
    SELECT beat INTO _beat FROM aqworker.pulse_of(_process);
    IF FOUND THEN
        UPDATE aqworker.pulses SET beat = beat + 1, renewed = _now, steady_since = _now
        WHERE process = _process AND beat = _beat;
    ELSE
        -- By the clock, to be above the dead versions from before an eviction.
        _beat := extract(epoch FROM _now) * 1000;
        INSERT INTO aqworker.pulses
        VALUES (_process, _beat, _now, _now, _grace, NULL, _now, pg_postmaster_start_time());
    END IF;
    INSERT INTO aqworker.leases VALUES (_owner, _ns, _process, _duration, _topic, _name)
    ON CONFLICT DO NOTHING;
END $$;

-- Ends some leases of a process, or with NULL all of them, and frees what they covered.
CREATE FUNCTION aqworker.end_leases(_ns text, _process text, _owners text[], _crashed boolean)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    _all text[];
    _beat bigint;
BEGIN
    PERFORM aqworker.lock_process(_process);
    _all := ARRAY(SELECT owner FROM aqworker.leases WHERE ns = _ns AND process = _process);
    _owners := coalesce(_owners, _all);
    PERFORM pg_advisory_xact_lock(1634824303, key)
    FROM (SELECT hashtext(owner) AS key FROM unnest(_owners) AS owner ORDER BY key) AS keys;
    DELETE FROM aqworker.leases WHERE owner = ANY (_owners);
    PERFORM aqworker.release_messages(_owners, _crashed);
    PERFORM aqworker.release_permits(_owners);
    IF _all <@ _owners THEN
        SELECT beat INTO _beat FROM aqworker.pulse_of(_process);
        DELETE FROM aqworker.pulses WHERE process = _process AND beat = _beat;
    END IF;
END $$;

-- The leases that one process, the judge, finds to be in trouble.
-- After an outage every lease has run out and every session is gone. So a lease is over only if the
-- judge has itself been in steady contact for a while, which lets the survivors renew first.
-- A session from before a restart or a failover proves nothing: its process may be unable to tell
-- that the server is back, and still be running tasks that have permits.
CREATE FUNCTION aqworker.troubled_leases(_ns text, _judge text, _steady interval)
RETURNS TABLE (process text, owner text, is_over boolean, is_newly_missed boolean)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    _now timestamptz := clock_timestamp();
BEGIN
    PERFORM pg_stat_clear_snapshot();  -- or a session that began a moment ago could seem gone
    RETURN QUERY
    SELECT * FROM (
        SELECT
            lease.process,
            lease.owner,
            (other.renewed + lease.duration < _now AND judge.steady_since + _steady <= _now)
                OR (other.missed IS NOT NULL AND other.grace
                    + greatest(other.missed, judge.steady_since, judge.session_since) <= _now),
            other.missed IS NULL
                AND other.session IS NOT NULL
                AND other.server_started = pg_postmaster_start_time()
                AND other.session NOT IN (SELECT pid FROM pg_stat_get_activity(NULL))
        FROM aqworker.pulse_of(_judge) AS judge,
            aqworker.leases AS lease,
            aqworker.pulse_of(lease.process) AS other
        WHERE _now BETWEEN judge.renewed AND judge.renewed + _steady
            AND lease.ns = _ns AND lease.process <> _judge
    ) AS found (process, owner, is_over, is_newly_missed)
    WHERE found.is_over OR found.is_newly_missed;
END $$;

-- Judges a process again under its lock, so that a renewal which came in between saves it.
CREATE FUNCTION aqworker.evict(_ns text, _judge text, _steady interval, _process text)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    _over text[];
    _is_newly_missed boolean;
    _beat bigint;
BEGIN
    PERFORM aqworker.lock_process(_process);
    SELECT array_agg(owner) FILTER (WHERE is_over), bool_or(is_newly_missed)
    INTO _over, _is_newly_missed
    FROM aqworker.troubled_leases(_ns, _judge, _steady) WHERE process = _process;
    IF _is_newly_missed THEN
        SELECT beat INTO _beat FROM aqworker.pulse_of(_process);
        UPDATE aqworker.pulses SET missed = clock_timestamp()
        WHERE process = _process AND beat = _beat;
    END IF;
    IF _over IS NOT NULL THEN
        PERFORM aqworker.end_leases(_ns, _process, _over, true);
    END IF;
END $$;

-- The members of a roster whose leases have not run out.
CREATE FUNCTION aqworker.members(_ns text, _topic text) RETURNS TABLE (owner text, name text)
LANGUAGE sql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    SELECT owner, name FROM aqworker.leases AS lease, aqworker.pulse_of(lease.process) AS pulse
    WHERE ns = _ns AND topic = _topic AND renewed + duration > clock_timestamp() AND missed IS NULL
$$;
