-- Limits on concurrency: who has a permit, and which tasks wait for one.
--
-- An old snapshot keeps every row that has passed through these tables, so no search may have to
-- step over those rows. A gate counts its permits, and notes where its live waiters and
-- reservations begin. Each change gives the gate a higher version, so its live row is found first.

CREATE TABLE aqworker.gates (
    id          bigint GENERATED ALWAYS AS IDENTITY,
    version     bigint GENERATED ALWAYS AS IDENTITY,
    size        bigint NOT NULL DEFAULT 0,
    used        bigint NOT NULL DEFAULT 0,  -- permits that are held or reserved
    first_rank  float8,                     -- no waiter comes before this rank and place
    first_place bigint,
    first_lapse timestamptz,                -- no reservation lapses before this
    due         timestamptz,                -- when to look for a free permit
    expires     timestamptz,                -- set while it has no permits and no waiters
    ns          text COLLATE "C" NOT NULL,
    key         text COLLATE "C" NOT NULL,
    PRIMARY KEY (ns, key, version)
);
CREATE INDEX gates_due ON aqworker.gates (due) WHERE due IS NOT NULL;
CREATE INDEX gates_expiry ON aqworker.gates (expires) WHERE expires IS NOT NULL;

-- A running task's permit lasts as long as its owner's lease. A reservation has the owner '' and a
-- ticket as its holder, and it lapses.
CREATE TABLE aqworker.permits (
    gate   bigint NOT NULL,
    lapses timestamptz,
    owner  text COLLATE "C" NOT NULL,
    ns     text COLLATE "C" NOT NULL,
    key    text COLLATE "C" NOT NULL,
    holder bytea NOT NULL,
    PRIMARY KEY (owner, ns, key, holder)
);
CREATE INDEX permits_reserved ON aqworker.permits (gate, lapses) WHERE lapses IS NOT NULL;

CREATE TABLE aqworker.waiters (
    gate    bigint NOT NULL,
    rank    float8 NOT NULL,
    place   bigint GENERATED ALWAYS AS IDENTITY,
    ns      text COLLATE "C" NOT NULL,
    queue   bytea NOT NULL,
    ticket  bytea NOT NULL,
    payload bytea NOT NULL,
    PRIMARY KEY (ns, queue, ticket)
);
CREATE INDEX waiters_in_line ON aqworker.waiters (gate, rank, place);

-- Returns a gate, without its lapsed reservations and with its first waiter found. The caller has
-- the gate's lock, and passes the gate to save_gate afterwards.
CREATE FUNCTION aqworker.load_gate(namespace text, gate_key text)
RETURNS aqworker.gates LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    g aqworker.gates;
    lapsed bigint;
BEGIN
    SELECT * INTO g FROM aqworker.gates WHERE ns = namespace AND key = gate_key
    ORDER BY version DESC LIMIT 1 FOR UPDATE;  -- against the sweeper
    IF NOT FOUND THEN
        INSERT INTO aqworker.gates (ns, key) VALUES (namespace, gate_key) RETURNING * INTO g;
    END IF;
    IF g.first_lapse <= moment THEN
        DELETE FROM aqworker.permits WHERE gate = g.id AND lapses BETWEEN g.first_lapse AND moment;
        GET DIAGNOSTICS lapsed = ROW_COUNT;
        g.used := g.used - lapsed;
    END IF;
    IF g.first_lapse IS NOT NULL THEN
        SELECT lapses INTO g.first_lapse FROM aqworker.permits
        WHERE gate = g.id AND lapses >= g.first_lapse ORDER BY lapses LIMIT 1;
    END IF;
    IF g.first_rank IS NOT NULL THEN
        SELECT rank, place INTO g.first_rank, g.first_place FROM aqworker.waiters
        WHERE gate = g.id AND (rank, place) >= (g.first_rank, g.first_place)
        ORDER BY rank, place LIMIT 1;
    END IF;
    RETURN g;
END $$;

-- A gate that has waiters and room is always due, so no waiter is forgotten.
CREATE FUNCTION aqworker.save_gate(g aqworker.gates)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    has_waiters boolean := g.first_rank IS NOT NULL;
BEGIN
    UPDATE aqworker.gates
    SET version = DEFAULT, size = g.size, used = g.used,
        first_rank = g.first_rank, first_place = g.first_place, first_lapse = g.first_lapse,
        due = CASE WHEN has_waiters AND g.used < g.size THEN moment ELSE g.first_lapse END,
        expires = CASE WHEN NOT has_waiters AND g.used = 0 THEN moment + interval '1 minute' END
    WHERE ns = g.ns AND key = g.key AND version = g.version;
END $$;

-- Deletes a permit, and returns 1 if it was there. A ticket comes with its queue and no owner, and
-- its waiter goes too.
CREATE FUNCTION aqworker.drop_permit(
    g aqworker.gates, owned_by text, held_by bytea, in_queue bytea
) RETURNS integer LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF in_queue IS NOT NULL THEN
        DELETE FROM aqworker.waiters WHERE ns = g.ns AND queue = in_queue AND ticket = held_by;
    END IF;
    DELETE FROM aqworker.permits
    WHERE owner = owned_by AND ns = g.ns AND key = g.key AND holder = held_by;
    RETURN FOUND::integer;
END $$;

-- Takes permits. Returns for each whether it was granted, or NULL if its owner has no lease. A
-- newcomer has no queue and no ticket. Held and reserved permits never exceed a gate's size.
CREATE FUNCTION aqworker.acquire_permits(
    namespace text, keys text[], sizes bigint[], owners text[], holders bytea[],
    queues bytea[], tickets bytea[]
) RETURNS SETOF boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    p record;
    g aqworker.gates;
    granted boolean;
    leased text[] := ARRAY(SELECT o FROM unnest(owners) AS o WHERE aqworker.has_lease(o));
BEGIN
    PERFORM aqworker.lock_keys('gates', namespace, keys);
    FOR p IN
        SELECT * FROM unnest(keys, sizes, owners, holders, queues, tickets)
            AS p (key, size, owner, holder, queue, ticket)
    LOOP
        IF p.owner <> ALL (leased) THEN
            RETURN NEXT NULL;
            CONTINUE;
        END IF;
        g := aqworker.load_gate(namespace, p.key);
        g.size := p.size;
        IF p.ticket IS NOT NULL THEN
            g.used := g.used - aqworker.drop_permit(g, '', p.ticket, p.queue);
        END IF;
        granted := EXISTS (  -- then this call is a repeat
            SELECT FROM aqworker.permits
            WHERE owner = p.owner AND ns = namespace AND key = p.key AND holder = p.holder
        );
        IF NOT granted AND g.used < g.size AND (p.ticket IS NOT NULL OR g.first_rank IS NULL) THEN
            INSERT INTO aqworker.permits (gate, owner, ns, key, holder)
            VALUES (g.id, p.owner, namespace, p.key, p.holder);
            g.used := g.used + 1;
            granted := true;
        END IF;
        PERFORM aqworker.save_gate(g);
        RETURN NEXT granted;
    END LOOP;
END $$;

-- Frees permits, each named as for drop_permit.
CREATE FUNCTION aqworker.free_permits(
    namespace text, keys text[], owners text[], holders bytea[], queues bytea[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    p record;
    g aqworker.gates;
BEGIN
    PERFORM aqworker.lock_keys('gates', namespace, keys);
    FOR p IN SELECT * FROM unnest(keys, owners, holders, queues) AS p (key, owner, holder, queue)
    LOOP
        g := aqworker.load_gate(namespace, p.key);
        g.used := g.used - aqworker.drop_permit(g, p.owner, p.holder, p.queue);
        PERFORM aqworker.save_gate(g);
    END LOOP;
END $$;

-- Frees these owners' permits. Call it after deleting their leases, in the same transaction.
-- has_lease sees to it that a permit has either been committed by then, or will be refused.
CREATE FUNCTION aqworker.release_permits(owners text[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    freed record;
    g aqworker.gates;
BEGIN
    IF NOT EXISTS (SELECT FROM aqworker.permits WHERE owner = ANY (owners)) THEN
        RETURN;
    END IF;
    PERFORM aqworker.lock_all_keys('gates');
    FOR freed IN
        WITH gone AS (DELETE FROM aqworker.permits WHERE owner = ANY (owners) RETURNING ns, key)
        SELECT ns, key, count(*) FROM gone GROUP BY ns, key
    LOOP
        g := aqworker.load_gate(freed.ns, freed.key);
        g.used := g.used - freed.count;
        PERFORM aqworker.save_gate(g);
    END LOOP;
END $$;

CREATE FUNCTION aqworker.park(
    namespace text, keys text[], sizes bigint[], queues bytea[], tickets bytea[], ranks float8[],
    payloads bytea[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    w record;
    g aqworker.gates;
    its_place bigint;
BEGIN
    PERFORM aqworker.lock_keys('gates', namespace, keys);
    FOR w IN
        SELECT * FROM unnest(keys, sizes, queues, tickets, ranks, payloads)
            AS w (key, size, queue, ticket, rank, payload)
    LOOP
        g := aqworker.load_gate(namespace, w.key);
        g.size := w.size;
        INSERT INTO aqworker.waiters (gate, rank, ns, queue, ticket, payload)
        VALUES (g.id, w.rank, namespace, w.queue, w.ticket, w.payload)
        ON CONFLICT (ns, queue, ticket)
        DO UPDATE SET gate = g.id, rank = w.rank, payload = w.payload
        RETURNING place INTO its_place;
        IF g.first_rank IS NULL OR (w.rank, its_place) < (g.first_rank, g.first_place) THEN
            g.first_rank := w.rank;
            g.first_place := its_place;
        END IF;
        PERFORM aqworker.save_gate(g);
    END LOOP;
END $$;

-- Reserves free permits for the next waiters, and returns them. If a payload does not fit in the
-- reply, it is NULL, and that waiter is the last.
-- A woken waiter stays parked, so it is not lost if the caller dies before publishing it.
CREATE FUNCTION aqworker.wake(namespace text, keys text[], lifetime float8)
RETURNS TABLE (gate_key text, its_queue bytea, its_ticket bytea, its_payload bytea)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    g aqworker.gates;
    lapse timestamptz;
    room bigint := aqworker.reply_limit();
    framing CONSTANT integer := 23;
BEGIN
    PERFORM aqworker.lock_keys('gates', namespace, keys);
    FOREACH gate_key IN ARRAY keys LOOP
        g := aqworker.load_gate(namespace, gate_key);
        lapse := aqworker.expiry(clock_timestamp(), lifetime);
        FOR its_queue, its_ticket, its_payload IN
            SELECT queue, ticket, payload FROM aqworker.waiters
            WHERE g.used < g.size AND gate = g.id AND (rank, place) >= (g.first_rank, g.first_place)
            ORDER BY rank, place
        LOOP
            EXIT WHEN g.used >= g.size OR room < 0;
            INSERT INTO aqworker.permits (gate, lapses, owner, ns, key, holder)
            VALUES (g.id, lapse, '', namespace, gate_key, its_ticket) ON CONFLICT DO NOTHING;
            CONTINUE WHEN NOT FOUND;  -- it has been woken already
            g.used := g.used + 1;
            g.first_lapse := least(g.first_lapse, lapse);
            room := room - framing - length(gate_key) - length(its_queue) - length(its_ticket)
                - length(its_payload);
            its_payload := CASE WHEN room >= 0 THEN its_payload END;
            RETURN NEXT;
        END LOOP;
        PERFORM aqworker.save_gate(g);
        EXIT WHEN room < 0;
    END LOOP;
END $$;

-- Returns some gates that have become due since a time, and the time up to which it has looked.
CREATE FUNCTION aqworker.due_gates(
    namespace text, since timestamptz, OUT keys text[], OUT reached timestamptz
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    SELECT array_agg(key), coalesce(min(due), moment) INTO keys, reached FROM (
        SELECT key, due FROM aqworker.gates
        WHERE ns = namespace AND due BETWEEN since AND moment ORDER BY due LIMIT 1000
    ) AS gates;
    reached := least(reached, moment - interval '1 second');  -- for changes yet to be committed
END $$;

-- Removes waiters. Their reserved permits stay.
CREATE FUNCTION aqworker.unpark(namespace text, keys text[], queues bytea[], tickets bytea[])
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    w record;
BEGIN
    PERFORM aqworker.lock_keys('gates', namespace, keys);
    FOR w IN SELECT * FROM unnest(queues, tickets) AS w (queue, ticket) LOOP
        DELETE FROM aqworker.waiters WHERE ns = namespace AND queue = w.queue AND ticket = w.ticket;
    END LOOP;
END $$;

CREATE FUNCTION aqworker.read_waiter(namespace text, in_queue bytea, its_ticket bytea)
RETURNS SETOF bytea LANGUAGE sql SET enable_seqscan = off SET jit = off AS $$
    SELECT payload FROM aqworker.waiters
    WHERE ns = namespace AND queue = in_queue AND ticket = its_ticket
$$;

CREATE FUNCTION aqworker.some_waiters(namespace text, in_queue bytea)
RETURNS TABLE (ticket bytea, payload bytea) LANGUAGE sql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    SELECT ticket, payload FROM aqworker.waiters WHERE ns = namespace AND queue = in_queue LIMIT 100
$$;

-- Removes waiters. Returns for each whether it was still there.
CREATE FUNCTION aqworker.purge_waiters(namespace text, in_queue bytea, tickets bytea[])
RETURNS SETOF boolean LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    its_ticket bytea;
BEGIN
    PERFORM aqworker.lock_all_keys('gates');
    FOREACH its_ticket IN ARRAY tickets LOOP
        DELETE FROM aqworker.waiters
        WHERE ns = namespace AND queue = in_queue AND ticket = its_ticket;
        RETURN NEXT FOUND;
    END LOOP;
END $$;
