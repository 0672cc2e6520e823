-- Queues, dead letters, serials and broadcasts.
--
-- These tables go from empty to huge in seconds, so their statistics mean nothing. A function that
-- reads one leaves the planner a single choice, the ordered index scan, and keeps that plan.
-- Locks are taken in this order: a lease, a serial, and then messages by rising id.

-- A message waits while it has no owner, and is ready from `due` on.
CREATE TABLE aqworker.messages (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    due     timestamptz NOT NULL,
    claim   bigint,                      -- which of its owner's claims took it
    crashes integer NOT NULL DEFAULT 0,  -- plus STARTED_MARK, once it has been started
    ns      text COLLATE "C" NOT NULL,
    queue   text COLLATE "C" NOT NULL,
    track   text COLLATE "C" NOT NULL,
    owner   text COLLATE "C",
    body    bytea NOT NULL
) WITH (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,
    autovacuum_vacuum_cost_delay = 0,
    toast.autovacuum_vacuum_scale_factor = 0.01, toast.autovacuum_vacuum_cost_delay = 0,
    vacuum_truncate = false  -- truncating locks the table against the application's inserts
);
CREATE INDEX messages_waiting ON aqworker.messages (ns, queue, track, due, id) WHERE owner IS NULL;
CREATE INDEX messages_held ON aqworker.messages (owner) WHERE owner IS NOT NULL;

CREATE TABLE aqworker.dead (
    id      bigint GENERATED ALWAYS AS IDENTITY,
    expires timestamptz NOT NULL,
    ns      text COLLATE "C" NOT NULL,
    queue   text COLLATE "C" NOT NULL,
    letter  bytea NOT NULL,
    PRIMARY KEY (ns, queue, id)
);
CREATE INDEX dead_expiry ON aqworker.dead (expires);

CREATE TABLE aqworker.serials (
    ns      text COLLATE "C" NOT NULL,
    key     bytea NOT NULL,
    serial  bigint NOT NULL,
    expires timestamptz NOT NULL,
    PRIMARY KEY (ns, key)
);
CREATE INDEX serials_expiry ON aqworker.serials (expires);

CREATE TABLE aqworker.broadcasts (
    xid     xid8 NOT NULL DEFAULT pg_current_xact_id(),
    id      bigint GENERATED ALWAYS AS IDENTITY,
    expires timestamptz NOT NULL,
    ns      text COLLATE "C" NOT NULL,
    topic   text COLLATE "C" NOT NULL,
    body    bytea NOT NULL,
    PRIMARY KEY (xid, id)
) WITH (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000,
    autovacuum_vacuum_cost_delay = 0,
    toast.autovacuum_vacuum_scale_factor = 0.01, toast.autovacuum_vacuum_cost_delay = 0
);
CREATE INDEX broadcasts_expiry ON aqworker.broadcasts (expires);

-- Adds messages, in order. It reads and locks nothing, so it is safe in an application's
-- transaction at any isolation level.
CREATE FUNCTION aqworker.publish(
    ns text, queues text[], tracks text[], delays float8[], bodies bytea[]
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO aqworker.messages (ns, queue, track, due, body)
    SELECT publish.ns, unnest(queues), unnest(tracks),
           clock_timestamp() + unnest(delays) * interval '1 second', unnest(bodies);
END $$;

-- Gives back what these owners hold. Call it after deleting their leases, in the same transaction.
-- A claim holds a lock on its lease, so it has either committed by then, or will find no lease.
CREATE FUNCTION aqworker.release_messages(owners text[], crashed boolean)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    held bigint[] := ARRAY(SELECT id FROM aqworker.messages WHERE owner = ANY (owners));
BEGIN
    -- array_position keeps the planner to the primary key, which gives the order of the locks.
    UPDATE aqworker.messages SET owner = NULL, crashes = crashes + crashed::integer
    WHERE id = ANY (held) AND array_position(owners, owner) IS NOT NULL;
END $$;
