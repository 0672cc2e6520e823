-- Jobs that an application's transaction has enqueued, until a worker has relayed them.
--
-- The rows of a sequence leave in the order of their ids. One that is found to be behind a row
-- which is not available gets `available` = infinity, so that no later scan meets it. It is then
-- taken together with the rows before it, or made available when they are removed.
CREATE TABLE aqworker.outbox (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    xid        xid8 NOT NULL DEFAULT pg_current_xact_id(),
    written    timestamptz NOT NULL DEFAULT clock_timestamp(),
    available  timestamptz NOT NULL DEFAULT clock_timestamp(),  -- when a relay may next take it
    due        timestamptz NOT NULL,
    takes      integer NOT NULL DEFAULT 0,
    ns         text COLLATE "C" NOT NULL,
    queue      text COLLATE "C" NOT NULL,
    track      text COLLATE "C" NOT NULL,
    job        bytea NOT NULL,
    unique_key bytea,
    sequence   text COLLATE "C",  -- a digest, with the namespace and the queue in it
    send       text,  -- set if the job needs outbox_entries
    record     bytea,
    body       bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX outbox_available ON aqworker.outbox (ns, available, id);
CREATE INDEX outbox_job ON aqworker.outbox (job);
CREATE INDEX outbox_unique_key ON aqworker.outbox (unique_key) WHERE unique_key IS NOT NULL;
CREATE INDEX outbox_sequence ON aqworker.outbox (sequence, id) WHERE sequence IS NOT NULL;

-- What a workflow needs in the store before any of its jobs is published.
CREATE TABLE aqworker.outbox_entries (
    key   bytea PRIMARY KEY,
    ns    text COLLATE "C" NOT NULL,
    send  text COLLATE "C" NOT NULL,
    token text NOT NULL,
    step  bigint NOT NULL,
    ttl   float8 NOT NULL,
    sent  bigint,  -- for a record that is to be listed
    body  bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX outbox_entries_send ON aqworker.outbox_entries (send);

-- The next two functions run in the application's transaction, at any isolation level. Each takes
-- and returns JSON as text, with bytes in base64, which every client library can pass.

-- Adds one send. It only inserts rows of its own, so it waits for nobody and conflicts with nobody.
-- It adds nothing for a sender of another version, and says so with no error.
CREATE FUNCTION aqworker.enqueue(request text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    given jsonb := request;
    namespace text := given ->> 'ns';
BEGIN
    IF CAST(given -> 'version' AS integer) <> (SELECT max(version) FROM aqworker.migrations) THEN
        RETURN 'another version';
    END IF;
    IF given -> 'direct_entries' IS NOT NULL THEN
        PERFORM aqworker.insert_entries(
            namespace, array_agg(decode(key, 'base64')), array_agg(token), array_agg(step),
            array_agg(final), array_agg(ttl), array_agg(decode(body, 'base64')), array_agg(sent))
        FROM jsonb_to_recordset(given -> 'direct_entries')
            AS (key text, token text, step bigint, final bool, ttl float8, body text, sent bigint);
    END IF;
    IF given -> 'direct' IS NOT NULL THEN
        PERFORM aqworker.publish(
            namespace, array_agg(queue), array_agg(track), array_agg(delay),
            array_agg(decode(body, 'base64')))
        FROM jsonb_to_recordset(given -> 'direct')
            AS (queue text, track text, delay float8, body text);
    END IF;
    IF given -> 'entries' IS NOT NULL THEN
        INSERT INTO aqworker.outbox_entries (key, ns, send, token, step, ttl, sent, body)
        SELECT decode(key, 'base64'), namespace, given ->> 'send', token, step, ttl, sent,
               decode(body, 'base64')
        FROM jsonb_to_recordset(given -> 'entries')
            AS (key text, token text, step bigint, ttl float8, sent bigint, body text);
    END IF;
    IF given -> 'jobs' IS NOT NULL THEN
        INSERT INTO aqworker.outbox
            (ns, send, queue, track, sequence, due, job, unique_key, record, body)
        SELECT namespace, given ->> 'send', queue, track, sequence,
               clock_timestamp() + make_interval(secs => delay), decode(job, 'base64'),
               decode(unique_key, 'base64'), decode(record, 'base64'), decode(body, 'base64')
        FROM jsonb_to_recordset(given -> 'jobs') AS (
            queue text, track text, sequence text, delay float8,
            job text, unique_key text, record text, body text
        );
    END IF;
    RETURN 'ok';
END
$$;

-- Tries a lock for each id or key, and returns the transaction's own earlier jobs that have them.
-- Locks come from a table that the whole server shares, so a transaction takes at most 32.
CREATE FUNCTION aqworker.reserve(request text) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    given jsonb := request;
    namespace text := given ->> 'ns';
    held bigint[] := coalesce(nullif(current_setting('aqworker.reserved', true), ''), '{}');
    wanted bigint;
    names bytea[];
    may_repeat boolean := false;
    uncontested boolean := true;
    own text[] := '{}';
BEGIN
    FOR wanted IN SELECT jsonb_array_elements_text(given -> 'locks') LOOP
        IF wanted = ANY (held) THEN
            may_repeat := true;
        ELSIF cardinality(held) >= 32 THEN
            may_repeat := true;
            EXIT;
        ELSIF pg_try_advisory_xact_lock(wanted) THEN
            held := held || wanted;
        ELSE
            uncontested := false;
        END IF;
    END LOOP;
    -- Like the locks, a local setting is undone by the rollback of a savepoint.
    PERFORM set_config('aqworker.reserved', CAST(held AS text), true);

    -- Under SERIALIZABLE, needless reads would make unrelated transactions conflict.
    IF may_repeat OR current_setting('transaction_isolation') <> 'serializable' THEN
        names := ARRAY(SELECT decode(jsonb_array_elements_text(given -> 'names'), 'base64'));
        own := ARRAY(
            SELECT translate(encode(record, 'base64'), chr(10), '') FROM aqworker.outbox
            WHERE (job = ANY (names) OR unique_key = ANY (names)) AND record IS NOT NULL
              AND ns || '' = namespace AND xid = pg_current_xact_id_if_assigned()
            ORDER BY id DESC);
    END IF;
    RETURN json_build_array(uncontested, own);
END
$$;

-- Returns the records under these keys, of jobs and of workflows that wait to be relayed.
CREATE FUNCTION aqworker.outbox_find(namespace text, keys bytea[])
RETURNS TABLE (key bytea, record bytea)
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT wanted, found.record FROM unnest(keys) AS wanted, LATERAL (
        SELECT o.id, o.ns, o.record FROM aqworker.outbox o WHERE o.job = wanted
        UNION ALL SELECT o.id, o.ns, o.record FROM aqworker.outbox o WHERE o.unique_key = wanted
        UNION ALL SELECT 0, e.ns, e.body FROM aqworker.outbox_entries e WHERE e.key = wanted
        OFFSET 0
    ) AS found
    WHERE found.ns = namespace AND found.record IS NOT NULL ORDER BY found.id;
END
$$;

-- Relays change a namespace's rows one statement at a time. No application takes this lock.
CREATE FUNCTION aqworker.lock_outbox(namespace text) RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('aqworker.outbox'), hashtext(namespace));
    RETURN clock_timestamp();
END
$$;

-- A sequence's rows after an id. It is inlined into its callers. With an equality in it, the
-- primary key would suit it too.
CREATE FUNCTION aqworker.outbox_sequence(key text, after bigint, most integer)
RETURNS SETOF aqworker.outbox LANGUAGE sql STABLE AS $$
    SELECT * FROM aqworker.outbox WHERE (sequence, id) > (key, after) AND sequence <= key
    ORDER BY sequence, id LIMIT most
$$;

-- Returns those of these sequences that have rows.
CREATE FUNCTION aqworker.outbox_sequences_among(keys text[]) RETURNS text[] LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN ARRAY(SELECT key FROM unnest(keys) AS key, aqworker.outbox_sequence(key, 0, 1));
END
$$;

-- Hides a page of rows from other relays for a while. The scan begins at `floor`, and the row that
-- takes the page past `max_bytes` is its last. It returns no bodies: the server commits only once it
-- has sent the reply, so a frozen relay would keep the rows locked.
-- It may find only rows that are behind others. It then returns `reached`, but no ids.
CREATE FUNCTION aqworker.outbox_take(
    namespace text, floor timestamptz, seconds float8, max_rows integer, max_bytes bigint,
    OUT ids bigint[], OUT reached timestamptz
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment timestamptz := aqworker.lock_outbox(namespace);
    met record;
    member record;
    sequences text[] := '{}';
    behind bigint[] := '{}';
BEGIN
    ids := '{}';
    FOR met IN
        SELECT id, available, sequence, length(body) AS size FROM aqworker.outbox
        WHERE ns = namespace AND available BETWEEN coalesce(floor, '-infinity') AND moment
        ORDER BY available, id LIMIT max_rows
    LOOP
        reached := met.available;
        IF met.sequence IS NULL THEN
            ids := ids || met.id;
            max_bytes := max_bytes - met.size;
        ELSIF met.sequence <> ALL (sequences) THEN
            sequences := sequences || met.sequence;
            FOR member IN
                SELECT id, available, length(body) AS size
                FROM aqworker.outbox_sequence(met.sequence, 0, max_rows - cardinality(ids))
            LOOP
                EXIT WHEN max_bytes <= 0 OR (member.available > moment AND isfinite(member.available));
                ids := ids || member.id;
                max_bytes := max_bytes - member.size;
            END LOOP;
        END IF;
        EXIT WHEN max_bytes <= 0 OR cardinality(ids) >= max_rows;
        IF met.sequence IS NOT NULL AND met.id <> ALL (ids) THEN
            behind := behind || met.id;
        END IF;
    END LOOP;

    IF behind <> '{}' THEN
        UPDATE aqworker.outbox SET available = 'infinity' WHERE id = ANY (behind);
    END IF;
    IF ids <> '{}' THEN
        UPDATE aqworker.outbox
        SET available = moment + make_interval(secs => seconds), takes = takes + 1
        WHERE id = ANY (ids);
    END IF;
END
$$;

-- Returns the ids of a page of a queue's rows, taken or not, after one id and up to another.
CREATE FUNCTION aqworker.outbox_page(
    namespace text, of_queue text, after bigint, up_to bigint, max_rows integer, max_bytes bigint
) RETURNS bigint[] LANGUAGE sql STABLE SET enable_seqscan = off SET enable_sort = off SET jit = off
AS $$
    WITH page AS MATERIALIZED (
        SELECT id, sum(length(body)) OVER (ORDER BY id) - length(body) AS before
        FROM aqworker.outbox
        WHERE ns = namespace AND queue = of_queue AND id > after AND id <= up_to
        ORDER BY id LIMIT max_rows
    )
    SELECT array_agg(id) FROM page WHERE before < max_bytes
$$;

CREATE FUNCTION aqworker.outbox_read(ids bigint[])
RETURNS TABLE (id bigint, queue text, track text, body bytea, delay float8, send text, takes integer)
LANGUAGE sql SET enable_seqscan = off SET jit = off AS $$
    SELECT id, queue, track, body, greatest(0, date_part('epoch', due - now())), send, takes
    FROM aqworker.outbox WHERE id = ANY (ids) ORDER BY id
$$;

-- Returns a page of the entries of these sends.
CREATE FUNCTION aqworker.outbox_entries_of(sends text[], max_rows integer, max_bytes bigint)
RETURNS SETOF aqworker.outbox_entries
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    entry aqworker.outbox_entries;
BEGIN
    FOR entry IN SELECT * FROM aqworker.outbox_entries WHERE send = ANY (sends) LIMIT max_rows LOOP
        RETURN NEXT entry;
        max_bytes := max_bytes - length(entry.body);
        EXIT WHEN max_bytes <= 0;
    END LOOP;
END
$$;

CREATE FUNCTION aqworker.outbox_remove_entries(keys bytea[]) RETURNS void
LANGUAGE sql SET enable_seqscan = off SET jit = off AS $$
    DELETE FROM aqworker.outbox_entries WHERE key = ANY (keys)
$$;

CREATE FUNCTION aqworker.outbox_postpone(namespace text, ids bigint[], seconds float8) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    moment timestamptz := aqworker.lock_outbox(namespace);
BEGIN
    UPDATE aqworker.outbox SET available = moment + make_interval(secs => seconds)
    WHERE id = ANY (ids);
END
$$;

-- Deletes rows, and returns those that had been taken only once. The row that follows them in a
-- sequence becomes available, if it was only behind them.
CREATE FUNCTION aqworker.outbox_remove(namespace text, ids bigint[], OUT sole bigint[])
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment timestamptz := aqworker.lock_outbox(namespace);
    keys text[];
    gone bigint[];
    followers bigint[];
BEGIN
    WITH removed AS (DELETE FROM aqworker.outbox WHERE id = ANY (ids) RETURNING id, takes, sequence)
    SELECT coalesce(array_agg(id) FILTER (WHERE takes = 1), '{}'),
           array_agg(sequence) FILTER (WHERE sequence IS NOT NULL),
           array_agg(id) FILTER (WHERE sequence IS NOT NULL)
    INTO sole, keys, gone FROM removed;
    IF keys IS NOT NULL THEN
        followers := ARRAY(
            SELECT follower.id
            FROM (SELECT key, min(id) FROM unnest(keys, gone) AS u (key, id) GROUP BY key) AS s (key, id),
                aqworker.outbox_sequence(s.key, s.id, 1) AS follower
            WHERE NOT isfinite(follower.available)
        );
        UPDATE aqworker.outbox SET available = moment WHERE id = ANY (followers);
    END IF;
END
$$;
