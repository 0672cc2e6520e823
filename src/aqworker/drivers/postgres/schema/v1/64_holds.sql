-- Taking keyed jobs, and the holds that a worker has on them.

-- A request as it is being served: who asks, and how much it may still get.
CREATE TYPE aqworker.request AS (
    holder text, number bigint, most integer, max_bytes bigint, taken integer,
    reply_room bigint,
    fitting integer  -- how many of the jobs fit in the reply
);

-- The first due times in each queue, from its floors on: of a line on a track, and of a delay.
CREATE FUNCTION aqworker.first_dues(
    namespace text, queues text[], its_track text, INOUT lines float8[], INOUT delays float8[]
) LANGUAGE plpgsql AS $$
BEGIN
    FOR i IN 1 .. cardinality(queues) LOOP
        lines[i] := coalesce((
            SELECT due FROM aqworker.keyed_lines
            WHERE ns = namespace AND queue = queues[i] AND track = its_track AND due >= lines[i]
            ORDER BY due LIMIT 1
        ), 'infinity');
        delays[i] := coalesce((
            SELECT due FROM aqworker.keyed_jobs
            WHERE ns = namespace AND queue = queues[i] AND stage = 'delayed' AND due >= delays[i]
            ORDER BY due LIMIT 1
        ), 'infinity');
    END LOOP;
END $$;

-- Raises floors to the first due times, but not past `settled`, from when on more may be set.
CREATE FUNCTION aqworker.raise_floors(INOUT floors float8[], dues float8[], settled float8)
LANGUAGE plpgsql AS $$
BEGIN
    FOR i IN 1 .. cardinality(dues) LOOP
        floors[i] := greatest(floors[i], least(dues[i], settled));
    END LOOP;
END $$;

-- Moves some of the jobs whose delay has ended into their lines.
CREATE FUNCTION aqworker.end_delays(namespace text, queues text[], floors float8[], moment float8)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    j aqworker.keyed_jobs;
    l aqworker.keyed_lines;
BEGIN
    FOR i IN 1 .. cardinality(queues) LOOP
        FOR j IN
            SELECT * FROM aqworker.keyed_jobs
            WHERE ns = namespace AND queue = queues[i] AND stage = 'delayed'
              AND due BETWEEN floors[i] AND moment
            ORDER BY due, place LIMIT 1000
        LOOP
            l := aqworker.line_up(l, j, false, moment);
        END LOOP;
    END LOOP;
    PERFORM aqworker.close_line(l, moment);
END $$;

CREATE FUNCTION aqworker.hold_job(INOUT r aqworker.request, j aqworker.keyed_jobs)
LANGUAGE plpgsql AS $$
BEGIN
    r.taken := r.taken + 1;
    r.max_bytes := r.max_bytes - j.size;
    r.reply_room := r.reply_room - j.size - octet_length(j.job) - length(j.queue) - 60;
    r.fitting := r.fitting + (r.reply_room >= 0)::integer;
    j.owner := r.holder;
    j.number := r.number;
    j.nth := r.taken;
    j.deadline := NULL;
    PERFORM aqworker.save_job(j, 'held');
END $$;

-- Holds up to `share` jobs of a due line, or has its gate turn it away. Its task may have no limit.
CREATE FUNCTION aqworker.serve_line(
    INOUT r aqworker.request, l aqworker.keyed_lines, share bigint,
    limit_name text, concurrency bigint, gap float8, moment float8
) LANGUAGE plpgsql AS $$
DECLARE
    gate_key text COLLATE "C" := aqworker.gate_key(limit_name, l.limit_key);
    g aqworker.keyed_gates;
    answer record;
    t aqworker.tier;
    j aqworker.keyed_jobs;
BEGIN
    IF l.gate IS NOT NULL AND l.gate IS DISTINCT FROM gate_key THEN
        PERFORM aqworker.leave_gate(l, moment);
    END IF;
    IF gate_key IS NOT NULL THEN
        answer := aqworker.ask_gate(aqworker.open_gate(l.ns, gate_key), l.key, concurrency, gap, moment);
        g := answer.g;
        IF answer.room = 0 THEN
            l.gate := gate_key;
            l.due := least(answer.retry, moment + aqworker.longest_rest());
            PERFORM aqworker.close_gate(g, moment);
            -- A job whose worker was lost is handed out past a shut gate, with no start.
            t := l.tiers[1];
            SELECT * INTO j FROM aqworker.keyed_jobs
            WHERE stage = 'ready' AND tier = t.id AND (round, place) >= (t.round, t.place)
            ORDER BY round, place LIMIT 1;
            IF j.crashes > 0 THEN
                l := aqworker.fall_out(l, j, moment);
                l.due := moment;
                j.start := 'infinity';
                j.booked := NULL;
                r := aqworker.hold_job(r, j);
            END IF;
            PERFORM aqworker.close_line(l, moment);
            RETURN;
        END IF;
        share := least(share, answer.room);
    END IF;

    <<tiers>>
    WHILE l.tiers <> '{}' LOOP
        t := l.tiers[1];
        FOR j IN
            SELECT * FROM aqworker.keyed_jobs
            WHERE stage = 'ready' AND tier = t.id AND (round, place) >= (t.round, t.place)
            ORDER BY round, place LIMIT share + 1
        LOOP
            IF share = 0 OR r.max_bytes <= 0 OR aqworker.opens_at(g) > moment THEN
                l.tiers[1] := ROW(t.rank, t.id, j.round, j.place);
                EXIT tiers;
            END IF;
            share := share - 1;
            j.gate := gate_key;
            j.start := greatest(g.next_start, moment);
            j.booked := CASE WHEN gap > 0 THEN j.start + gap END;
            g.next_start := coalesce(j.booked, 0);
            g.used := g.used + 1;
            r := aqworker.hold_job(r, j);
        END LOOP;
        l.tiers := l.tiers[2 : ];
    END LOOP;

    IF gate_key IS NOT NULL THEN
        g := aqworker.strike_line(g, l.key, concurrency IS NULL OR g.used < concurrency, moment);
        PERFORM aqworker.close_gate(g, moment);
    END IF;
    l.gate := NULL;
    l.due := moment;
    PERFORM aqworker.close_line(l, moment);
END $$;

-- The jobs that a request took, from just after one position up to another.
CREATE FUNCTION aqworker.read_taken(holder text, its_number bigint, after integer, last integer)
RETURNS TABLE (
    job bytea, queue text, body bytea, merged boolean, turn bigint, crashes integer,
    started boolean, start float8
) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN QUERY
    SELECT j.job, j.queue, (SELECT b.body FROM aqworker.keyed_bodies b WHERE b.id = j.body),
           j.merged, j.turn, j.crashes, j.started, j.start
    FROM aqworker.keyed_jobs j
    WHERE j.owner = holder AND j.number = its_number AND j.nth > after AND j.nth <= last
    ORDER BY j.nth;
END $$;

CREATE FUNCTION aqworker.request_key(holder text, number bigint) RETURNS bytea
LANGUAGE sql STABLE AS $$
    SELECT aqworker.fence_key(holder || ' ' || number::text)
$$;

-- Serves a request. The arrays from `tasks` to `gaps` are its terms. Those from `jobs` on are the
-- columns of read_taken, for as many jobs as fit in a reply. With no lease, `taken` is NULL.
CREATE FUNCTION aqworker.take_keyed(
    namespace text, holder text, number bigint, most integer, max_bytes bigint,
    from_queues text[], its_track text,
    tasks text[], limits text[], concurrencies bigint[], gaps float8[],
    INOUT line_floors float8[], INOUT delay_floors float8[],
    OUT seek_time float8, OUT moment float8, OUT next_due float8, OUT stirred text[],
    OUT taken integer,
    OUT jobs bytea[], OUT queues text[], OUT bodies bytea[], OUT merged boolean[],
    OUT turns bigint[], OUT crashes integer[], OUT started boolean[], OUT starts float8[]
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    r aqworker.request := ROW(holder, number, most, max_bytes, 0, aqworker.reply_limit(), 0);
    visits integer := most + 1000;  -- bounds the time spent on lines that are turned away
    settled float8;
    dues record;
    lines aqworker.keyed_lines[];
    l aqworker.keyed_lines;
    share integer;
    i integer;
BEGIN
    IF NOT aqworker.has_lease(holder) THEN
        RETURN;
    END IF;
    -- A request that finds nothing to do does not queue for the lock. But whoever has the lock may
    -- yet commit due times from when it got it.
    settled := CASE WHEN aqworker.try_waitlists_lock(namespace) THEN 0 ELSE -10 END;
    moment := date_part('epoch', clock_timestamp());
    settled := settled + moment;
    dues := aqworker.first_dues(namespace, from_queues, its_track, line_floors, delay_floors);
    seek_time := date_part('epoch', clock_timestamp()) - moment;
    line_floors := aqworker.raise_floors(line_floors, dues.lines, settled);
    delay_floors := aqworker.raise_floors(delay_floors, dues.delays, settled);

    IF moment >= ANY (dues.delays) OR (most > 0 AND moment >= ANY (dues.lines)) THEN
        moment := aqworker.lock_waitlists(namespace);
        IF aqworker.read_serial(namespace, aqworker.request_key(holder, number)) IS NOT NULL THEN
            RETURN;
        END IF;
        IF moment >= ANY (dues.delays) THEN
            PERFORM aqworker.end_delays(namespace, from_queues, delay_floors, moment);
        END IF;
        WHILE r.taken < most AND r.max_bytes > 0 AND visits > 0 LOOP
            -- Each pass goes on after `l`, the last line that was visited.
            lines := ARRAY(
                SELECT first.line FROM unnest(from_queues, line_floors) AS q (queue, floor), LATERAL (
                    SELECT k AS line, k.due, k.version FROM aqworker.keyed_lines k
                    WHERE k.ns = namespace AND k.queue = q.queue AND k.track = its_track
                      AND (k.due, k.version) >
                          (greatest(q.floor, l.due), CASE WHEN l.due >= q.floor THEN l.version ELSE 0 END)
                      AND k.due <= moment
                    ORDER BY k.due, k.version LIMIT most - r.taken
                ) AS first
                ORDER BY first.due, first.version LIMIT most - r.taken
            );
            EXIT WHEN lines = '{}';
            visits := visits - cardinality(lines);
            share := ceil((most - r.taken)::float8 / cardinality(lines));
            FOREACH l IN ARRAY lines LOOP
                i := array_position(tasks, l.task);
                r := aqworker.serve_line(
                    r, l, least(share, most - r.taken), limits[i], concurrencies[i], gaps[i], moment
                );
                EXIT WHEN r.taken = most OR r.max_bytes <= 0;
            END LOOP;
        END LOOP;
        dues := aqworker.first_dues(namespace, from_queues, its_track, line_floors, delay_floors);
        line_floors := aqworker.raise_floors(line_floors, dues.lines, moment);
        delay_floors := aqworker.raise_floors(delay_floors, dues.delays, moment);
    END IF;

    SELECT coalesce(min(due), 'infinity') - date_part('epoch', clock_timestamp()) INTO next_due
    FROM unnest(dues.lines || dues.delays) AS due;
    stirred := aqworker.stirred_queues();
    taken := r.taken;
    IF r.fitting > 0 THEN
        SELECT array_agg(t.job), array_agg(t.queue), array_agg(t.body), array_agg(t.merged),
               array_agg(t.turn), array_agg(t.crashes), array_agg(t.started), array_agg(t.start)
        INTO jobs, queues, bodies, merged, turns, crashes, started, starts
        FROM aqworker.read_taken(holder, number, 0, r.fitting) AS t;
    END IF;
END $$;

-- For requests whose replies never came. One may be running, or still be on its way to the server:
-- the lock waits for it, and the fence stops it. After this they take nothing more.
CREATE FUNCTION aqworker.fence_requests(namespace text, holder text, numbers bigint[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM aqworker.lock_waitlists(namespace);
    PERFORM aqworker.raise_serial(namespace, aqworker.request_key(holder, number), 1, 3600)
    FROM unnest(numbers) AS number;
END $$;

CREATE FUNCTION aqworker.read_holds(holder text)
RETURNS TABLE (job bytea, turn bigint, number bigint) LANGUAGE sql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    SELECT j.job, j.turn, j.number FROM aqworker.keyed_jobs j WHERE j.owner = holder
$$;

CREATE FUNCTION aqworker.mark_keyed_started(
    namespace text, holders text[], jobs bytea[], turns bigint[], numbers bigint[]
) RETURNS SETOF boolean LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    h record;
BEGIN
    PERFORM aqworker.lock_waitlists(namespace);
    FOR h IN SELECT * FROM unnest(holders, jobs, turns, numbers) AS h (holder, job, turn, number) LOOP
        UPDATE aqworker.keyed_jobs SET started = true
        WHERE job = h.job AND owner IS NOT DISTINCT FROM h.holder
          AND turn = h.turn AND number = h.number;
        RETURN NEXT FOUND;
    END LOOP;
END $$;
