-- The gates of keyed jobs. A gate is read by open_gate, and written back by close_gate.

CREATE FUNCTION aqworker.gate_key(limit_name text, limit_key text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT limit_name || chr(10) || limit_key
$$;

CREATE FUNCTION aqworker.open_gate(namespace text, gate_key text, OUT g aqworker.keyed_gates)
LANGUAGE plpgsql AS $$
BEGIN
    SELECT * INTO g FROM aqworker.keyed_gates WHERE ns = namespace AND key = gate_key
    ORDER BY version DESC LIMIT 1;
    IF NOT FOUND THEN
        g := ROW(0, 0, 0, 0, NULL, NULL, namespace, gate_key, '{}');
    END IF;
END $$;

CREATE FUNCTION aqworker.close_gate(g aqworker.keyed_gates, moment float8)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM aqworker.keyed_gates WHERE ns = g.ns AND key = g.key AND version = g.version;
    g.version := nextval('aqworker.keyed_numbers');
    g.expires := CASE WHEN g.used = 0 AND g.lines = '{}'
        THEN aqworker.idle_expiry(greatest(moment, g.next_start, g.shut_until)) END;
    INSERT INTO aqworker.keyed_gates VALUES (g.*);
END $$;

-- From when neither its rate nor a holding back stops a job.
CREATE FUNCTION aqworker.opens_at(g aqworker.keyed_gates) RETURNS float8 LANGUAGE sql IMMUTABLE AS $$
    SELECT greatest(g.next_start - aqworker.horizon(), g.shut_until)
$$;

-- Makes the first line at a gate due, and keeps the gate's room for it. That line must not be open.
CREATE FUNCTION aqworker.call_first_line(INOUT g aqworker.keyed_gates, moment float8)
LANGUAGE plpgsql AS $$
DECLARE
    opens float8 := greatest(moment, aqworker.opens_at(g));
    its_queue text;
BEGIN
    IF g.lines = '{}' THEN
        RETURN;
    END IF;
    g.kept_until := least(g.kept_until, opens + aqworker.patience());
    UPDATE aqworker.keyed_lines SET due = opens, version = nextval('aqworker.keyed_numbers')
    WHERE ctid = (
        SELECT ctid FROM aqworker.keyed_lines WHERE ns = g.ns AND key = g.lines[1]
        ORDER BY version DESC LIMIT 1
    ) AND coalesce(due, 0) > opens
    RETURNING queue INTO its_queue;
    IF FOUND THEN
        PERFORM aqworker.stir(its_queue);
    END IF;
END $$;

-- Takes a line off a gate's list. If it was first, the next is called, provided `has_room`.
CREATE FUNCTION aqworker.strike_line(
    INOUT g aqworker.keyed_gates, line_key text, has_room boolean, moment float8
) LANGUAGE plpgsql AS $$
DECLARE
    was_first boolean := g.lines[1] = line_key;
BEGIN
    g.lines := array_remove(g.lines, line_key);
    IF was_first THEN
        g.kept_until := NULL;
        IF has_room THEN
            g := aqworker.call_first_line(g, moment);
        END IF;
    END IF;
END $$;

-- For a line that has no more jobs, or whose task now has another limit.
CREATE FUNCTION aqworker.leave_gate(l aqworker.keyed_lines, moment float8)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM aqworker.close_gate(
        aqworker.strike_line(aqworker.open_gate(l.ns, l.gate), l.key, true, moment), moment
    );
END $$;

-- Says for how many of a line's jobs a gate has room. If for none, the line joins the gate's list,
-- and `retry` is when it is due again.
CREATE FUNCTION aqworker.ask_gate(
    INOUT g aqworker.keyed_gates, line_key text, concurrency bigint, gap float8, moment float8,
    OUT room bigint, OUT retry float8
) LANGUAGE plpgsql AS $$
DECLARE
    lines_ahead integer;
BEGIN
    -- The rate may have been raised or removed since the last start was booked.
    g.next_start := CASE WHEN gap > 0
        THEN least(g.next_start, moment + aqworker.horizon() + gap) ELSE 0 END;
    room := coalesce(concurrency - g.used, 2147483647);
    IF aqworker.opens_at(g) > moment OR room <= 0 THEN
        retry := CASE WHEN aqworker.opens_at(g) > moment
            THEN aqworker.opens_at(g) ELSE moment + aqworker.patience() END;
        g.kept_until := NULL;
    END IF;
    WHILE retry IS NULL LOOP
        lines_ahead := coalesce(array_position(g.lines, line_key) - 1, cardinality(g.lines));
        -- Each line ahead has a place kept for it, but a rate has only one next start.
        IF lines_ahead = 0 OR (gap = 0 AND room > lines_ahead) THEN
            room := room - lines_ahead;
            RETURN;
        ELSIF g.kept_until <= moment THEN
            g := aqworker.strike_line(g, g.lines[1], false, moment);
        ELSE
            g := aqworker.call_first_line(g, moment);
            retry := g.kept_until;
        END IF;
    END LOOP;
    room := 0;
    IF line_key <> ALL (g.lines) THEN
        g.lines := g.lines || line_key;
    END IF;
END $$;

-- Frees the places of jobs that were held. One that still has `booked` gives its start back.
-- No line may be open.
CREATE FUNCTION aqworker.free_places(jobs aqworker.keyed_jobs[], moment float8)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    j record;
    g aqworker.keyed_gates;
BEGIN
    FOR j IN
        SELECT ns, gate, start, booked, gate IS DISTINCT FROM lead(gate) OVER turns AS is_last
        FROM unnest(jobs) WHERE gate IS NOT NULL
        WINDOW turns AS (ORDER BY gate, start DESC) ORDER BY gate, start DESC
    LOOP
        IF g.key IS DISTINCT FROM j.gate THEN
            g := aqworker.open_gate(j.ns, j.gate);
        END IF;
        g.used := g.used - 1;
        IF g.next_start = j.booked THEN
            g.next_start := j.start;
        END IF;
        IF j.is_last THEN
            PERFORM aqworker.close_gate(aqworker.call_first_line(g, moment), moment);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION aqworker.hold_back(namespace text, limit_name text, limit_key text, seconds float8)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment float8 := aqworker.lock_waitlists(namespace);
    g aqworker.keyed_gates := aqworker.open_gate(namespace, aqworker.gate_key(limit_name, limit_key));
BEGIN
    g.shut_until := greatest(g.shut_until, moment + seconds);
    g.kept_until := NULL;
    PERFORM aqworker.close_gate(g, moment);
END $$;

-- Returns the seconds until the start that it has booked, or NULL if the gate is shut.
CREATE FUNCTION aqworker.book_start(namespace text, limit_name text, limit_key text, gap float8)
RETURNS float8 LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment float8 := aqworker.lock_waitlists(namespace);
    g aqworker.keyed_gates := aqworker.open_gate(namespace, aqworker.gate_key(limit_name, limit_key));
    start float8 := greatest(g.next_start, moment);
BEGIN
    IF g.shut_until > moment THEN
        RETURN NULL;
    ELSIF gap = 0 THEN
        RETURN 0;
    END IF;
    g.next_start := start + gap;
    IF start > moment + aqworker.horizon() THEN
        g.shut_until := g.next_start;
    END IF;
    g.kept_until := NULL;
    PERFORM aqworker.close_gate(g, moment);
    RETURN start - moment;
END $$;
