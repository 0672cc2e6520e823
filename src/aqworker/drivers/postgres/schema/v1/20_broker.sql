-- Queues, dead letters, serials and broadcasts.
--
-- These tables go from empty to huge in seconds, so their statistics mean nothing. Every query is
-- therefore in a function, and its settings leave the planner only index scans, planned once.
-- Where a row is found by its id, the owner is tested in a form that no index can serve.
-- Locks are taken in this order: an owner's claims, its lease, a serial, and messages by rising id.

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
    PRIMARY KEY (ns, queue, id) INCLUDE (expires)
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
    namespace text, queues text[], tracks text[], delays float8[], bodies bytea[]
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO aqworker.messages (ns, queue, track, due, body)
    SELECT namespace, unnest(queues), unnest(tracks),
           clock_timestamp() + unnest(delays) * interval '1 second', unnest(bodies);
END $$;

-- Raises the number under a key. False if it is that high already.
CREATE FUNCTION aqworker.raise_serial(namespace text, key bytea, serial bigint, ttl float8)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO aqworker.serials AS old
    VALUES (namespace, key, serial, clock_timestamp() + ttl * interval '1 second')
    ON CONFLICT ON CONSTRAINT serials_pkey DO UPDATE
    SET serial = excluded.serial, expires = excluded.expires
    WHERE excluded.serial > old.serial OR old.expires <= clock_timestamp();
    RETURN FOUND;
END $$;

CREATE FUNCTION aqworker.read_serial(namespace text, key bytea) RETURNS bigint LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        SELECT s.serial FROM aqworker.serials s
        WHERE s.ns = namespace AND s.key = read_serial.key AND s.expires > clock_timestamp()
    );
END $$;

-- The key of the serial that holds the last claim which an owner has abandoned.
CREATE FUNCTION aqworker.fence_key(owner text) RETURNS bytea LANGUAGE sql STABLE AS $$
    SELECT decode('00', 'hex') || convert_to(owner, 'UTF8')
$$;

CREATE FUNCTION aqworker.lock_claims(owner text) RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(hashtext('aqworker.claims'), hashtext(owner))
$$;

-- Takes ready messages from lanes, in the order given, until there are `most` or `max_bytes`.
-- It takes nothing without a lease, or if claim `number` has been abandoned. It writes nothing,
-- and locks nothing, unless a message is ready.
CREATE FUNCTION aqworker.claim_messages(
    namespace text, owner text, number bigint, most integer, max_bytes bigint,
    queues text[], tracks text[],
    INOUT floors timestamptz[],  -- where to start in each lane, or NULL for its bottom
    OUT seek_time float8,        -- the seconds that it took to find the lanes' first messages
    OUT next_due float8,         -- the seconds until a delayed message is ready, if that is soon
    OUT counts integer[],        -- how many came from each lane that had its turn
    OUT ids bigint[], OUT crashes integer[],
    OUT bodies bytea[]           -- of the first messages, as many as fit in a reply
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    began timestamptz := clock_timestamp();
    -- Most rows commit within this time of being inserted, and so do not land below a floor.
    settled timestamptz := began - interval '20 milliseconds';
    heads timestamptz[];
    may_take boolean;
    taken tid[] := '{}';
    reply_full_at bigint := max_bytes - aqworker.reply_limit();
    place tid;
    its_id bigint;
    its_crashes integer;
    its_body bytea;
    reached timestamptz;
BEGIN
    heads := ARRAY(
        SELECT (
            SELECT m.due FROM aqworker.messages m
            WHERE m.ns = namespace AND m.queue = lane.queue AND m.track = lane.track
              AND m.owner IS NULL
              AND m.due BETWEEN coalesce(lane.floor, '-infinity') AND began + interval '1 second'
            ORDER BY m.due LIMIT 1
        )
        FROM unnest(queues, tracks, floors) AS lane (queue, track, floor)
    );
    seek_time := date_part('epoch', clock_timestamp() - began);
    counts := '{}';
    bodies := '{}';

    FOR lane IN 1 .. cardinality(queues) LOOP
        floors[lane] := least(heads[lane], settled);
        CONTINUE WHEN cardinality(taken) >= most OR max_bytes <= 0;
        counts[lane] := 0;
        IF heads[lane] > began THEN
            next_due := least(next_due, date_part('epoch', heads[lane] - began));
        END IF;
        CONTINUE WHEN heads[lane] IS NULL OR heads[lane] > began;

        IF may_take IS NULL THEN
            PERFORM aqworker.lock_claims(owner);
            may_take := aqworker.has_lease(owner) AND number
                > coalesce(aqworker.read_serial(namespace, aqworker.fence_key(owner)), 0);
        END IF;
        CONTINUE WHEN NOT may_take;

        counts[lane] := -cardinality(taken);
        FOR place, reached, its_id, its_crashes, its_body IN
            SELECT m.ctid, m.due, m.id, m.crashes, m.body FROM aqworker.messages m
            WHERE m.ns = namespace AND m.queue = queues[lane] AND m.track = tracks[lane]
              AND m.owner IS NULL AND m.due BETWEEN heads[lane] AND began
            ORDER BY m.due, m.id LIMIT most - cardinality(taken)
            FOR UPDATE SKIP LOCKED
        LOOP
            taken := taken || place;
            ids := ids || its_id;
            crashes := crashes || its_crashes;
            max_bytes := max_bytes - octet_length(its_body);
            IF max_bytes >= reply_full_at THEN
                bodies := bodies || its_body;
            END IF;
            EXIT WHEN max_bytes <= 0;
        END LOOP;
        counts[lane] := counts[lane] + cardinality(taken);
        floors[lane] := least(coalesce(reached, heads[lane]), settled);
    END LOOP;

    IF cardinality(taken) > 0 THEN
        UPDATE aqworker.messages m SET owner = claim_messages.owner, claim = number
        WHERE m.ctid = ANY (taken);
    END IF;
END $$;

-- Undoes a claim whose reply never came. The claim may have committed, be running, or still be on
-- its way to the server: the lock waits for it, and the fence stops it.
CREATE FUNCTION aqworker.abandon_claim(namespace text, owner text, number bigint)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    held bigint[];
BEGIN
    PERFORM aqworker.lock_claims(owner);
    PERFORM aqworker.raise_serial(namespace, aqworker.fence_key(owner), number, 86400);
    held := ARRAY(
        SELECT m.id FROM aqworker.messages m
        WHERE m.owner = abandon_claim.owner AND m.claim = number
    );
    UPDATE aqworker.messages m SET owner = NULL
    WHERE m.id = ANY (held) AND m.owner IS NOT DISTINCT FROM abandon_claim.owner;
END $$;

-- Gives back what these owners hold. Call it after deleting their leases, in the same transaction.
-- A claim holds a lock on its lease, so it has either committed by then, or will find no lease.
CREATE FUNCTION aqworker.release_messages(owners text[], crashed boolean)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    held bigint[] := ARRAY(SELECT id FROM aqworker.messages WHERE owner = ANY (owners));
BEGIN
    UPDATE aqworker.messages SET owner = NULL, crashes = crashes + crashed::integer
    WHERE id = ANY (held) AND array_position(owners, owner) IS NOT NULL;
END $$;

CREATE FUNCTION aqworker.held_messages(owner text, ids bigint[])
RETURNS bigint[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN ARRAY(
        SELECT m.id FROM aqworker.messages m
        WHERE m.id = ANY (ids) AND m.owner IS NOT DISTINCT FROM held_messages.owner
    );
END $$;

CREATE FUNCTION aqworker.mark_started(owner text, id bigint, mark integer)
RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    UPDATE aqworker.messages m SET crashes = m.crashes | mark
    WHERE m.id = mark_started.id AND m.owner IS NOT DISTINCT FROM mark_started.owner;
    RETURN FOUND;
END $$;

-- Forgets messages, whoever holds them now: their work has been done.
CREATE FUNCTION aqworker.ack(ids bigint[]) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    DELETE FROM aqworker.messages WHERE id = ANY (ids);
END $$;

-- Releases, replaces or buries those of `ids` that the owner still holds, and returns them.
-- Each successor and each letter comes with the id of the message whose place it takes.
CREATE FUNCTION aqworker.move_messages(
    namespace text, owner text, ids bigint[], released bigint[],
    replaced bigint[], queues text[], tracks text[], delays float8[], bodies bytea[],
    buried bigint[], letters bytea[], letter_ttl float8
) RETURNS bigint[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    held bigint[] := ARRAY(
        SELECT m.id FROM aqworker.messages m
        WHERE m.id = ANY (ids) AND m.owner IS NOT DISTINCT FROM move_messages.owner
        ORDER BY m.id FOR UPDATE
    );
BEGIN
    PERFORM aqworker.publish(
        namespace, array_agg(s.queue), array_agg(s.track), array_agg(s.delay), array_agg(s.body)
    )
    FROM unnest(replaced, queues, tracks, delays, bodies) AS s (id, queue, track, delay, body)
    WHERE s.id = ANY (held);

    PERFORM aqworker.bury(
        namespace, (SELECT m.queue FROM aqworker.messages m WHERE m.id = b.id), b.letter, letter_ttl
    )
    FROM unnest(buried, letters) AS b (id, letter) WHERE b.id = ANY (held);

    DELETE FROM aqworker.messages m WHERE m.id = ANY (held) AND m.id <> ALL (released);
    UPDATE aqworker.messages m SET owner = NULL WHERE m.id = ANY (held);
    RETURN held;
END $$;

CREATE FUNCTION aqworker.bury(namespace text, queue text, letter bytea, ttl float8)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO aqworker.dead (ns, queue, letter, expires)
    VALUES (namespace, queue, letter, clock_timestamp() + ttl * interval '1 second');
END $$;

CREATE FUNCTION aqworker.last_message_id() RETURNS bigint LANGUAGE sql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
    SELECT id FROM aqworker.messages ORDER BY id DESC LIMIT 1
$$;

-- Returns a page of a lane's waiting messages: those from `floor` on, up to `last_id`.
CREATE FUNCTION aqworker.read_waiting(
    namespace text, queue text, track text, floor timestamptz, last_id bigint,
    most integer, max_bytes bigint
) RETURNS TABLE (id bigint, due timestamptz, body bytea) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    FOR id, due, body IN
        SELECT m.id, m.due, m.body FROM aqworker.messages m
        WHERE m.ns = namespace AND m.queue = read_waiting.queue AND m.track = read_waiting.track
          AND m.owner IS NULL AND m.due >= coalesce(floor, '-infinity') AND m.id + 0 <= last_id
        ORDER BY m.due, m.id LIMIT most
    LOOP
        RETURN NEXT;
        max_bytes := max_bytes - octet_length(body);
        EXIT WHEN max_bytes <= 0;
    END LOOP;
END $$;

-- Removes those of these messages that are still waiting, and returns their ids.
CREATE FUNCTION aqworker.purge(ids bigint[]) RETURNS SETOF bigint LANGUAGE sql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
    DELETE FROM aqworker.messages WHERE id = ANY (ids) AND num_nulls(owner) = 1 RETURNING id
$$;

CREATE FUNCTION aqworker.read_messages(ids bigint[])
RETURNS TABLE (id bigint, body bytea) LANGUAGE sql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
    SELECT m.id, m.body FROM aqworker.messages m WHERE m.id = ANY (ids)
$$;

-- Counts about `most` of each lane's waiting messages, from just above its floor.
-- A lane that may have more gets a new floor.
CREATE FUNCTION aqworker.count_waiting(
    namespace text, queue text, tracks text[], floors timestamptz[], most integer
) RETURNS TABLE (track text, ready bigint, delayed bigint, floor timestamptz)
LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
    SELECT lane.track, counts.*
    FROM unnest(tracks, floors) AS lane (track, floor), LATERAL (
        SELECT count(*) FILTER (WHERE page.due <= statement_timestamp()),
               count(*) FILTER (WHERE page.due > statement_timestamp()),
               CASE WHEN count(*) >= most THEN max(page.due) END
        FROM (
            SELECT m.due FROM aqworker.messages m
            WHERE m.ns = namespace AND m.queue = count_waiting.queue
              AND m.track = lane.track AND m.owner IS NULL
              AND m.due > coalesce(lane.floor, '-infinity')
            ORDER BY m.due FETCH FIRST (most) ROWS WITH TIES
        ) AS page
    ) AS counts
$$;

-- Returns the queue of each message that a consumer holds.
CREATE FUNCTION aqworker.held_queues(namespace text) RETURNS SETOF text LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
    SELECT m.queue FROM aqworker.messages m WHERE m.owner IS NOT NULL AND m.ns = namespace
$$;

CREATE FUNCTION aqworker.count_dead(namespace text, queue text) RETURNS bigint LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
    SELECT count(*) FROM aqworker.dead d
    WHERE d.ns = namespace AND d.queue = count_dead.queue AND d.expires > clock_timestamp()
$$;

-- Steps from each queue's name to the next, and so reads one row of each.
CREATE FUNCTION aqworker.known_queues(namespace text) RETURNS SETOF text LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
    WITH RECURSIVE known (queue) AS (
        SELECT '' COLLATE "C"
        UNION ALL
        SELECT least(
            (
                SELECT m.queue FROM aqworker.messages m
                WHERE m.ns = namespace AND m.queue > known.queue AND m.owner IS NULL
                ORDER BY m.queue LIMIT 1
            ), (
                SELECT d.queue FROM aqworker.dead d
                WHERE d.ns = namespace AND d.queue > known.queue ORDER BY d.queue LIMIT 1
            )
        )
        FROM known WHERE known.queue IS NOT NULL
    )
    SELECT queue FROM known WHERE queue <> '' UNION SELECT aqworker.held_queues(namespace)
$$;

CREATE FUNCTION aqworker.last_dead_id(namespace text, queue text) RETURNS bigint LANGUAGE sql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
    SELECT d.id FROM aqworker.dead d WHERE d.ns = namespace AND d.queue = last_dead_id.queue
    ORDER BY d.id DESC LIMIT 1
$$;

-- Returns a page of dead letters, each cut to `head` bytes unless that is NULL.
CREATE FUNCTION aqworker.read_dead(
    namespace text, queue text, first_id bigint, last_id bigint,
    head integer, most integer, max_bytes bigint
) RETURNS TABLE (id bigint, size integer, letter bytea) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    FOR id, size, letter IN
        SELECT d.id, octet_length(d.letter), coalesce(substr(d.letter, 1, head), d.letter)
        FROM aqworker.dead d
        WHERE d.ns = namespace AND d.queue = read_dead.queue
          AND d.id BETWEEN first_id AND last_id AND d.expires > clock_timestamp()
        ORDER BY d.id LIMIT most
    LOOP
        RETURN NEXT;
        max_bytes := max_bytes - size;
        EXIT WHEN max_bytes <= 0;
    END LOOP;
END $$;

-- Returns a page of whole dead letters, newest first.
CREATE FUNCTION aqworker.read_newest_dead(
    namespace text, queue text, before_id bigint, most integer, max_bytes bigint
) RETURNS TABLE (id bigint, size integer, letter bytea) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    FOR id, size, letter IN
        SELECT d.id, octet_length(d.letter), d.letter FROM aqworker.dead d
        WHERE d.ns = namespace AND d.queue = read_newest_dead.queue
          AND d.id < before_id AND d.expires > clock_timestamp()
        ORDER BY d.id DESC LIMIT most
    LOOP
        RETURN NEXT;
        max_bytes := max_bytes - size;
        EXIT WHEN max_bytes <= 0;
    END LOOP;
END $$;

CREATE FUNCTION aqworker.remove_dead(namespace text, queue text, ids bigint[])
RETURNS SETOF bigint LANGUAGE sql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
    DELETE FROM aqworker.dead d
    WHERE d.ns = namespace AND d.queue = remove_dead.queue AND d.id = ANY (ids) RETURNING d.id
$$;

-- Returns a page of the broadcasts that committed between two snapshots, from just after the row
-- (`after_xid`, `after_id`). Ids commit out of order, but each transaction falls in exactly one
-- such interval: at `since` it was running or had not begun, and at `upto` it had ended.
-- With no `upto`, the interval ends now. With no `since`, it is empty.
CREATE FUNCTION aqworker.read_broadcasts(
    namespace text, wanted text[], most integer, max_bytes bigint,
    since text, INOUT upto text, INOUT after_xid text, INOUT after_id bigint,
    OUT read_at timestamptz, OUT has_more boolean, OUT topics text[], OUT bodies bytea[]
) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    ending pg_snapshot := coalesce(upto::pg_snapshot, pg_current_snapshot());
    beginning pg_snapshot := coalesce(since::pg_snapshot, ending);
    first_xid xid8 := coalesce(after_xid, '0');
    first_id bigint := coalesce(after_id + 1, 0);
    running xid8[] := ARRAY(SELECT x FROM pg_snapshot_xip(beginning) AS x WHERE x >= first_xid);
    not_begun xid8 := greatest(pg_snapshot_xmax(beginning), first_xid);
    found_row record;
BEGIN
    upto := ending;
    read_at := statement_timestamp();
    has_more := false;
    topics := '{}';
    bodies := '{}';
    FOR found_row IN
        SELECT b.xid, b.id, b.topic, b.body FROM (
            (SELECT xmin, * FROM aqworker.broadcasts WHERE xid = ANY (running) ORDER BY xid, id)
            UNION ALL
            (SELECT xmin, * FROM aqworker.broadcasts WHERE xid >= not_begun ORDER BY xid, id)
        ) AS b
        WHERE b.ns = namespace AND b.topic = ANY (wanted)
          AND (b.xid > first_xid OR b.id >= first_id) AND pg_visible_in_snapshot(b.xid, ending)
          AND b.xmin = b.xid::xid  -- a row from a restored dump has another server's xid
    LOOP
        has_more := cardinality(topics) >= most OR max_bytes <= 0;
        EXIT WHEN has_more;
        topics := topics || found_row.topic;
        bodies := bodies || found_row.body;
        max_bytes := max_bytes - octet_length(found_row.body);
        after_xid := found_row.xid;
        after_id := found_row.id;
    END LOOP;
END $$;
