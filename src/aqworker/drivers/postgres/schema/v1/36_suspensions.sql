-- The next messages of suspended jobs. They are waiting tasks, so they never expire.
-- Suspensions are locked in key order, and a tag changes only under its suspension's lock.

CREATE TABLE aqworker.suspensions (
    due     timestamptz NOT NULL,
    turn    bigint NOT NULL,
    lease   bigint,  -- the transaction that woke it. Until `due`, publishing it is up to that caller.
    ns      text COLLATE "C" NOT NULL,
    key     bytea NOT NULL,
    job     bytea NOT NULL,
    queue   bytea NOT NULL,
    tags    bytea[] NOT NULL,
    payload bytea NOT NULL,
    PRIMARY KEY (key, ns)
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000);
-- Every row is in both. Their conditions keep a search by key, planned on an empty table, from them.
CREATE INDEX suspensions_due ON aqworker.suspensions (ns, due) WHERE due IS NOT NULL;
CREATE INDEX suspensions_by_queue ON aqworker.suspensions (ns, queue) WHERE queue IS NOT NULL;

-- A tag is a digest of the namespace and the tag's text, which may be too long for an index.
CREATE TABLE aqworker.suspension_tags (
    tag bytea NOT NULL,
    key bytea NOT NULL,
    PRIMARY KEY (tag, key)
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 1000);

CREATE FUNCTION aqworker.drop_suspension(namespace text, its_key bytea)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    its_tags bytea[];
BEGIN
    DELETE FROM aqworker.suspensions WHERE key = its_key AND ns = namespace
    RETURNING tags INTO its_tags;
    IF FOUND THEN
        DELETE FROM aqworker.suspension_tags WHERE tag = ANY (its_tags) AND key = its_key;
    END IF;
END $$;

-- A job that is under a lease is on its way already.
CREATE FUNCTION aqworker.make_due(namespace text, its_key bytea) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE aqworker.suspensions SET due = least(due, clock_timestamp())
    WHERE key = its_key AND ns = namespace AND lease IS NULL;
END $$;

-- Wakes a job, unless it is under a lease already. Returns the new lease, or NULL.
CREATE FUNCTION aqworker.lease_suspension(
    namespace text, its_key bytea, ttl float8, OUT its_lease bigint
) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE aqworker.suspensions
    SET lease = txid_current(), due = aqworker.expiry(clock_timestamp(), ttl)
    WHERE key = its_key AND ns = namespace
      AND (lease IS NULL OR lease <> txid_current() AND due <= clock_timestamp())
    RETURNING lease INTO its_lease;
END $$;

-- Each request's tags are packed, and distinct.
CREATE FUNCTION aqworker.suspend(
    namespace text, keys bytea[], jobs bytea[], turns bigint[], crash_counts bigint[], runs bytea[],
    seen bigint[], queues bytea[], payloads bytea[], delays float8[], tag_lists bytea[], ttls float8[]
) RETURNS SETOF smallint LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    standings smallint[] := array_fill(0, ARRAY[cardinality(keys)]);
    r record;
    j aqworker.journals;
    its_tags bytea[];
BEGIN
    FOR r IN
        SELECT *
        FROM unnest(keys, jobs, turns, crash_counts, runs, seen, queues, payloads, delays, tag_lists, ttls)
            WITH ORDINALITY AS r (key, job, turn, crashes, run, seen, queue, payload, delay, tags, ttl, place)
        ORDER BY key, place
    LOOP
        j := aqworker.lock_journal(namespace, r.key);
        standings[r.place] := aqworker.standing(j, r.job, r.turn, r.crashes, r.run);
        CONTINUE WHEN standings[r.place] <> 0;
        IF (SELECT count FROM aqworker.last_line(j.id)) > r.seen THEN
            standings[r.place] := 4;  -- BEHIND
            CONTINUE;
        END IF;
        j.turn := j.turn + 1;
        j.crashes := 0;
        j.run := NULL;
        PERFORM aqworker.save_journal(j, r.delay + r.ttl);
        its_tags := aqworker.unpacked(r.tags);
        -- The holder has dropped any earlier suspension, when it opened the journal.
        INSERT INTO aqworker.suspensions (ns, key, job, turn, queue, tags, payload, due)
        VALUES (namespace, r.key, j.job, j.turn, r.queue, its_tags, r.payload,
                aqworker.expiry(clock_timestamp(), r.delay));
        INSERT INTO aqworker.suspension_tags (tag, key) SELECT unnest(its_tags), r.key;
    END LOOP;
    RETURN QUERY SELECT unnest(standings);
END $$;

-- A reminder is a suspension with no journal, no tags and an empty queue.
CREATE FUNCTION aqworker.remind(
    namespace text, keys bytea[], jobs bytea[], turns bigint[], queues bytea[], payloads bytea[],
    delays float8[]
) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    r record;
BEGIN
    FOR r IN
        SELECT * FROM unnest(keys, jobs, turns, queues, payloads, delays)
            WITH ORDINALITY AS r (key, job, turn, queue, payload, delay, place)
        ORDER BY key, place
    LOOP
        INSERT INTO aqworker.suspensions (ns, key, job, turn, queue, tags, payload, due)
        VALUES (namespace, r.key, r.job, r.turn, r.queue, '{}', r.payload,
                aqworker.expiry(clock_timestamp(), r.delay))
        ON CONFLICT (key, ns) DO UPDATE SET job = excluded.job, turn = excluded.turn,
            payload = excluded.payload, due = excluded.due, lease = NULL;
    END LOOP;
END $$;

-- Leases a page of the jobs that have fallen due since a time, for read_taken. It also returns the
-- time up to which it has left none, and the seconds until the next job is due, or NULL.
CREATE FUNCTION aqworker.take_due(
    namespace text, since timestamptz, ttl float8,
    OUT its_lease bigint, OUT lapses timestamptz, OUT reached timestamptz, OUT wait float8
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    room bigint := 4194304;
    taken tid[] := '{}';
    s record;
    next timestamptz;
BEGIN
    FOR s IN
        SELECT ctid, length(payload) AS size FROM aqworker.suspensions
        WHERE ns = namespace AND due BETWEEN since AND moment
        ORDER BY due LIMIT 1000 FOR UPDATE SKIP LOCKED
    LOOP
        taken := array_append(taken, s.ctid);
        room := room - s.size;
        EXIT WHEN room <= 0;
    END LOOP;
    IF cardinality(taken) > 0 THEN
        its_lease := txid_current();
        lapses := aqworker.expiry(clock_timestamp(), ttl);
        UPDATE aqworker.suspensions SET lease = its_lease, due = lapses WHERE ctid = ANY (taken);
    END IF;
    SELECT due INTO next FROM aqworker.suspensions
    WHERE ns = namespace AND due >= since ORDER BY due LIMIT 1;
    reached := least(next, moment - interval '1 second');  -- for changes yet to be committed
    wait := date_part('epoch', next - clock_timestamp());
END $$;

CREATE TYPE aqworker.woken AS (key bytea, job bytea, turn bigint, queue bytea, payload bytea);

CREATE FUNCTION aqworker.read_taken(namespace text, its_lease bigint, lapses timestamptz)
RETURNS SETOF aqworker.woken LANGUAGE sql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    SELECT key, job, turn, queue, payload FROM aqworker.suspensions
    WHERE ns = namespace AND due = lapses AND lease = its_lease
$$;

-- Returns a row for each key, of NULLs if it is not under that lease. It stops after 4 MiB.
CREATE FUNCTION aqworker.read_leased(namespace text, keys bytea[], leases bigint[])
RETURNS SETOF aqworker.woken LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    room bigint := 4194304;
    r record;
    w aqworker.woken;
BEGIN
    FOR r IN SELECT * FROM unnest(keys, leases) AS r (key, lease) LOOP
        SELECT key, job, turn, queue, payload INTO w FROM aqworker.suspensions
        WHERE key = r.key AND ns = namespace AND lease = r.lease;
        RETURN NEXT w;
        room := room - coalesce(length(w.payload), 0);
        EXIT WHEN room <= 0;
    END LOOP;
END $$;

-- Returns up to 1,000 of a queue's suspended jobs, and stops after 4 MiB.
CREATE FUNCTION aqworker.read_suspended(namespace text, in_queue bytea)
RETURNS SETOF aqworker.woken LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    room bigint := 4194304;
    w aqworker.woken;
BEGIN
    FOR w IN
        SELECT key, job, turn, queue, payload FROM aqworker.suspensions
        WHERE ns = namespace AND queue = in_queue LIMIT 1000
    LOOP
        RETURN NEXT w;
        room := room - length(w.payload);
        EXIT WHEN room <= 0;
    END LOOP;
END $$;

-- It leaps from each queue to the next in the index, however many jobs they have.
CREATE FUNCTION aqworker.suspended_queues(namespace text)
RETURNS SETOF bytea LANGUAGE sql SET enable_seqscan = off SET jit = off AS $$
    WITH RECURSIVE found (name) AS (
        (SELECT queue FROM aqworker.suspensions
         WHERE ns = namespace AND queue >= '' ORDER BY queue LIMIT 1)
        UNION ALL
        SELECT (SELECT queue FROM aqworker.suspensions
                WHERE ns = namespace AND queue > name ORDER BY queue LIMIT 1)
        FROM found WHERE name IS NOT NULL
    )
    SELECT name FROM found WHERE name IS NOT NULL
$$;

CREATE FUNCTION aqworker.dismiss(namespace text, keys bytea[], jobs bytea[], turns bigint[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    r record;
BEGIN
    FOR r IN SELECT * FROM unnest(keys, jobs, turns) AS r (key, job, turn) ORDER BY key LOOP
        PERFORM FROM aqworker.suspensions
        WHERE key = r.key AND ns = namespace AND job = r.job AND turn = r.turn FOR UPDATE;
        IF FOUND THEN
            PERFORM aqworker.drop_suspension(namespace, r.key);
        END IF;
    END LOOP;
END $$;

-- Makes up to 1,000 jobs due, going through the tags in order from after a key of the first.
-- If there may be more, it returns how many tags it has finished, and the last key of the next.
CREATE FUNCTION aqworker.wake_tagged(
    namespace text, tags bytea[], after_key bytea, OUT finished integer, OUT last_key bytea
) LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    page CONSTANT integer := 1000;
    keys bytea[] := '{}';
    its_tag bytea;
    its_key bytea;
BEGIN
    finished := 0;
    FOREACH its_tag IN ARRAY tags LOOP
        keys := keys || ARRAY(
            SELECT key FROM aqworker.suspension_tags WHERE tag = its_tag AND key > after_key
            ORDER BY key LIMIT page - cardinality(keys)
        );
        last_key := keys[page];
        EXIT WHEN last_key IS NOT NULL;
        finished := finished + 1;
        after_key := '';
    END LOOP;
    FOR its_key IN SELECT DISTINCT unnest(keys) ORDER BY 1 LOOP
        PERFORM aqworker.make_due(namespace, its_key);
    END LOOP;
END $$;
