-- Putting, settling and removing keyed jobs.

CREATE FUNCTION aqworker.full_tags(namespace text, tags text[]) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT array_agg(namespace || ' ' || tag) FROM unnest(tags) AS tag
$$;

-- `tags` has spaces between them.
CREATE FUNCTION aqworker.keep_body(
    message bytea, namespace text, name bytea, tags text, OUT id bigint
) LANGUAGE plpgsql AS $$
BEGIN
    id := nextval('aqworker.keyed_numbers');
    IF tags = '' THEN
        INSERT INTO aqworker.keyed_bodies VALUES (id, message);
    ELSE
        INSERT INTO aqworker.keyed_bodies
        VALUES (id, message, name, aqworker.full_tags(namespace, string_to_array(tags, ' ')));
    END IF;
END $$;

CREATE FUNCTION aqworker.drop_body(body_id bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM aqworker.keyed_bodies WHERE id = body_id;
END $$;

-- Returns a job as it is at the start of a turn.
CREATE FUNCTION aqworker.with_turn(INOUT j aqworker.keyed_jobs, t aqworker.turn)
LANGUAGE plpgsql AS $$
BEGIN
    j.turn := t.turn;
    j.due := t.due;
    j.body := t.body;
    j.size := t.size;
    j.priority := t.priority;
    j.queue := t.queue;
    j.track := t.track;
    j.task := t.task;
    j.limit_key := t.limit_key;
    j.fair_key := t.fair_key;
    j.sequence := t.sequence;
    j.crashes := 0;
    j.started := false;
    j.merged := false;
END $$;

-- The last row of a sequence. It is inlined into its callers.
CREATE FUNCTION aqworker.last_of_sequence(namespace text, in_queue text, its_sequence text)
RETURNS SETOF aqworker.keyed_jobs LANGUAGE sql STABLE AS $$
    SELECT * FROM aqworker.keyed_jobs
    WHERE ns = namespace AND queue = in_queue AND sequence = its_sequence
    ORDER BY place DESC LIMIT 1
$$;

CREATE FUNCTION aqworker.delete_job(j aqworker.keyed_jobs) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM aqworker.keyed_jobs
    WHERE ns = j.ns AND queue = j.queue AND sequence = j.sequence AND place = j.place;
END $$;

-- Adds a job at the end of its sequence.
CREATE FUNCTION aqworker.add_job(
    INOUT l aqworker.keyed_lines, namespace text, name bytea, t aqworker.turn, deadline float8,
    moment float8
) LANGUAGE plpgsql AS $$
DECLARE
    j aqworker.keyed_jobs := aqworker.with_turn(NULL, t);
    last aqworker.keyed_jobs;
BEGIN
    j.ns := namespace;
    j.job := name;
    j.place := nextval('aqworker.keyed_numbers');
    j.deadline := deadline;
    IF t.sequence <> '' THEN
        SELECT * INTO last FROM aqworker.last_of_sequence(namespace, j.queue, j.sequence);
    END IF;
    IF last.stage <> 'ended' THEN
        PERFORM aqworker.save_job(j, 'behind');
        RETURN;
    ELSIF last.stage = 'ended' THEN
        PERFORM aqworker.delete_job(last);
    END IF;
    l := aqworker.line_up(l, j, false, moment);
END $$;

-- Removes a job, and lets the next of its sequence go on.
CREATE FUNCTION aqworker.forget_job(
    INOUT l aqworker.keyed_lines, j aqworker.keyed_jobs, moment float8
) LANGUAGE plpgsql AS $$
DECLARE
    follower aqworker.keyed_jobs;
BEGIN
    l := aqworker.fall_out(l, j, moment);
    PERFORM aqworker.drop_body(j.body);
    IF j.sequence <> '' AND j.stage <> 'behind' THEN
        SELECT * INTO follower FROM aqworker.keyed_jobs
        WHERE ns = j.ns AND queue = j.queue AND sequence = j.sequence AND place > j.place
        ORDER BY place LIMIT 1;
        IF NOT FOUND THEN
            j.job := NULL;
            j.deadline := NULL;
            j.expires := aqworker.idle_expiry(moment);
            PERFORM aqworker.save_job(j, 'ended');
            RETURN;
        END IF;
        l := aqworker.line_up(l, follower, false, moment);
    END IF;
    PERFORM aqworker.delete_job(j);
END $$;

-- Gives a job a new turn, which ends any hold on it.
CREATE FUNCTION aqworker.renew_job(
    INOUT l aqworker.keyed_lines, j aqworker.keyed_jobs, t aqworker.turn, ahead boolean,
    moment float8
) LANGUAGE plpgsql AS $$
BEGIN
    IF j.queue <> t.queue COLLATE "C" OR j.sequence <> t.sequence COLLATE "C" THEN
        l := aqworker.add_job(aqworker.forget_job(l, j, moment), j.ns, j.job, t, NULL, moment);
        RETURN;
    END IF;
    l := aqworker.fall_out(l, j, moment);
    PERFORM aqworker.drop_body(j.body);
    IF j.stage = 'behind' THEN
        PERFORM aqworker.save_job(aqworker.with_turn(j, t), 'behind');
    ELSE
        l := aqworker.line_up(l, aqworker.with_turn(j, t), ahead, moment);
    END IF;
END $$;

-- Saves a job whose due time has changed. That matters only until it is in its line.
CREATE FUNCTION aqworker.retime_job(
    INOUT l aqworker.keyed_lines, j aqworker.keyed_jobs, moment float8
) LANGUAGE plpgsql AS $$
BEGIN
    IF j.stage = 'delayed' THEN
        l := aqworker.line_up(l, j, false, moment);
    ELSE
        PERFORM aqworker.save_job(j, j.stage);
    END IF;
END $$;

-- Puts the first of these jobs, as many as the reply has room for. Returns for each the job that
-- it was merged into, or NULL.
CREATE FUNCTION aqworker.put_keyed(
    namespace text, jobs bytea[], max_delays float8[], turns bigint[], delays float8[],
    bodies bytea[], priorities integer[], queues text[], tracks text[], tasks text[],
    limit_keys text[], fair_keys text[], sequences text[], tags text[]
) RETURNS SETOF bytea LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment float8 := aqworker.lock_waitlists(namespace);
    room bigint := aqworker.reply_limit();
    w record;
    t aqworker.turn;
    j aqworker.keyed_jobs;
    l aqworker.keyed_lines;
    merged_into bytea;
BEGIN
    FOR w IN
        SELECT * FROM unnest(
            jobs, max_delays, turns, delays, bodies, priorities, queues, tracks, tasks,
            limit_keys, fair_keys, sequences, tags
        ) AS w (
            job, max_delay, turn, delay, body, priority, queue, track, task,
            limit_key, fair_key, sequence, tags
        )
    LOOP
        merged_into := NULL;
        SELECT * INTO j FROM aqworker.keyed_job(namespace, w.job);
        IF NOT FOUND OR w.turn > greatest(j.turn, (j.next).turn) THEN
            t := ROW(
                w.turn, moment + w.delay, aqworker.keep_body(w.body, namespace, w.job, w.tags),
                octet_length(w.body), w.priority, w.queue, w.track, w.task, w.limit_key,
                w.fair_key, w.sequence
            );
            IF j.stage = 'held' THEN
                PERFORM aqworker.drop_body((j.next).body);
                j.next := t;
                PERFORM aqworker.save_job(j, 'held');
            ELSIF j.stage IS NOT NULL THEN
                l := aqworker.renew_job(l, j, t, false, moment);
            ELSE
                IF w.max_delay IS NOT NULL AND w.sequence <> '' THEN
                    SELECT * INTO j FROM aqworker.last_of_sequence(namespace, w.queue, w.sequence);
                END IF;
                IF j.deadline IS NULL THEN
                    l := aqworker.add_job(l, namespace, w.job, t, moment + w.max_delay, moment);
                ELSE
                    PERFORM aqworker.drop_body(j.body);
                    j.body := t.body;
                    j.size := t.size;
                    j.merged := true;
                    j.due := CASE j.stage WHEN 'ready' THEN j.due ELSE least(t.due, j.deadline) END;
                    l := aqworker.retime_job(l, j, moment);
                    merged_into := j.job;
                END IF;
            END IF;
        END IF;
        RETURN NEXT merged_into;
        room := room - 11 - coalesce(octet_length(merged_into), 0);
        EXIT WHEN room < 0;
    END LOOP;
    PERFORM aqworker.close_line(l, moment);
END $$;

-- Ends a hold without ending its job, which goes ahead in its line unless it has a later turn.
CREATE FUNCTION aqworker.give_back(
    INOUT l aqworker.keyed_lines, j aqworker.keyed_jobs, crashed boolean, moment float8
) LANGUAGE plpgsql AS $$
BEGIN
    IF (j.next).turn IS NOT NULL THEN
        l := aqworker.renew_job(l, j, j.next, false, moment);
    ELSE
        j.crashes := greatest(j.crashes + crashed::integer, j.started::integer);
        l := aqworker.line_up(l, j, true, moment);
    END IF;
END $$;

-- Ends holds. `changes` has the names of the members of Change. The arrays from `turns` on describe
-- the successors, one for each REPLACE.
CREATE FUNCTION aqworker.settle_keyed(
    namespace text, holder text, jobs bytea[], held_turns bigint[], numbers bigint[],
    changes text[], aheads boolean[], began boolean[],
    turns bigint[], delays float8[], bodies bytea[], priorities integer[], queues text[],
    tracks text[], tasks text[], limit_keys text[], fair_keys text[], sequences text[],
    tags text[],
    OUT effects boolean[], OUT stirred text[]
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment float8 := aqworker.lock_waitlists(namespace);
    s record;
    n integer := 0;
    j aqworker.keyed_jobs;
    l aqworker.keyed_lines;
    freed aqworker.keyed_jobs[];
BEGIN
    FOR s IN
        SELECT * FROM unnest(jobs, held_turns, numbers, changes, aheads, began)
            WITH ORDINALITY AS s (job, turn, number, change, ahead, began, i)
    LOOP
        n := n + (s.change = 'REPLACE')::integer;
        SELECT * INTO j FROM aqworker.keyed_job(namespace, s.job);
        IF (j.owner = holder AND j.turn = s.turn AND j.number = s.number) IS NOT TRUE THEN
            effects[s.i] := FOUND AND s.change = 'END' AND j.owner IS NULL AND j.turn <= s.turn;
            IF effects[s.i] THEN
                l := aqworker.forget_job(l, j, moment);
            END IF;
            CONTINUE;
        END IF;

        effects[s.i] := true;
        IF j.gate IS NOT NULL THEN
            j.booked := CASE WHEN NOT s.began THEN j.booked END;
            freed := array_append(freed, j);
        END IF;
        IF s.change = 'RELEASE' OR (j.next).turn IS NOT NULL THEN
            l := aqworker.give_back(l, j, false, moment);
        ELSIF s.change = 'REPLACE' THEN
            l := aqworker.renew_job(l, j, ROW(
                turns[n], moment + delays[n],
                aqworker.keep_body(bodies[n], namespace, s.job, tags[n]),
                octet_length(bodies[n]), priorities[n], queues[n], tracks[n], tasks[n],
                limit_keys[n], fair_keys[n], sequences[n]
            ), s.ahead, moment);
        ELSIF s.change = 'STEP_ASIDE' AND j.sequence <> '' THEN
            PERFORM aqworker.drop_body(j.body);
            j.body := NULL;
            PERFORM aqworker.save_job(j, 'aside');
        ELSE
            l := aqworker.forget_job(l, j, moment);
        END IF;
    END LOOP;
    PERFORM aqworker.close_line(l, moment);
    IF freed IS NOT NULL THEN
        PERFORM aqworker.free_places(freed, moment);
    END IF;
    stirred := aqworker.stirred_queues();
END $$;

-- Gives back what these owners hold. Call it after deleting their leases, in the same transaction.
-- has_lease sees to it that a hold has either been committed by then, or will be refused.
-- The lock may be in great demand, and an eviction that gave up on it would never get its turn.
CREATE FUNCTION aqworker.release_keyed(namespace text, owners text[], crashed boolean)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan SET lock_timeout = 0 AS $$
DECLARE
    moment float8;
    j aqworker.keyed_jobs;
    l aqworker.keyed_lines;
    freed aqworker.keyed_jobs[];
BEGIN
    IF NOT EXISTS (SELECT FROM aqworker.keyed_jobs WHERE owner = ANY (owners)) THEN
        RETURN;
    END IF;
    moment := aqworker.lock_waitlists(namespace);
    FOR j IN SELECT * FROM aqworker.keyed_jobs WHERE owner = ANY (owners) LOOP
        l := aqworker.give_back(l, j, crashed, moment);
        j.booked := NULL;
        freed := array_append(freed, j);
    END LOOP;
    PERFORM aqworker.close_line(l, moment);
    PERFORM aqworker.free_places(freed, moment);
END $$;

CREATE FUNCTION aqworker.hurry_keyed(namespace text, jobs bytea[]) RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment float8 := aqworker.lock_waitlists(namespace);
    name bytea;
    t aqworker.turn;
    j aqworker.keyed_jobs;
    l aqworker.keyed_lines;
BEGIN
    FOREACH name IN ARRAY jobs LOOP
        SELECT * INTO j FROM aqworker.keyed_job(namespace, name);
        IF j.stage = 'aside' THEN
            l := aqworker.forget_job(l, j, moment);
        ELSIF FOUND THEN
            t := j.next;
            IF t.turn IS NOT NULL THEN
                t.due := least(t.due, moment);
                j.next := t;
            END IF;
            j.due := least(j.due, moment);
            j.deadline := NULL;
            l := aqworker.retime_job(l, j, moment);
        END IF;
    END LOOP;
    PERFORM aqworker.close_line(l, moment);
    RETURN aqworker.stirred_queues();
END $$;

-- Hurries a page of the jobs that have any of these tags, which they lose.
CREATE FUNCTION aqworker.hurry_tagged(
    namespace text, wanted text[], most integer, OUT hurried integer, OUT stirred text[]
) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    names bytea[];
BEGIN
    PERFORM aqworker.lock_waitlists(namespace);
    WITH untagged AS (
        UPDATE aqworker.keyed_bodies SET tags = NULL WHERE id = ANY (ARRAY(
            SELECT id FROM aqworker.keyed_bodies
            WHERE tags && aqworker.full_tags(namespace, wanted) LIMIT most
        )) RETURNING job
    )
    SELECT coalesce(array_agg(job), '{}') INTO names FROM untagged;
    hurried := cardinality(names);
    stirred := aqworker.hurry_keyed(namespace, names);
END $$;

-- Returns a page of the jobs that nobody holds, each sequence from its end. One that has stepped
-- aside has no body.
CREATE FUNCTION aqworker.list_purgeable(
    namespace text, in_queue text, most integer, max_bytes bigint
) RETURNS TABLE (job bytea, body_id bigint, body bytea, merged boolean) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    FOR job, body_id, body, merged IN
        SELECT j.job, j.body, aqworker.body_of(j.body), j.merged FROM aqworker.keyed_jobs j
        WHERE j.ns = namespace AND j.queue = in_queue AND j.stage NOT IN ('held', 'ended')
        ORDER BY j.sequence DESC, j.place DESC LIMIT most
    LOOP
        RETURN NEXT;
        max_bytes := max_bytes - coalesce(octet_length(body), 0);
        EXIT WHEN max_bytes <= 0;
    END LOOP;
END $$;

-- Removes those of these jobs that nobody holds, and that still have the bodies that were listed.
CREATE FUNCTION aqworker.purge_keyed(
    namespace text, jobs bytea[], body_ids bigint[], OUT effects boolean[], OUT stirred text[]
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment float8 := aqworker.lock_waitlists(namespace);
    j aqworker.keyed_jobs;
    l aqworker.keyed_lines;
BEGIN
    FOR i IN 1 .. cardinality(jobs) LOOP
        SELECT * INTO j FROM aqworker.keyed_job(namespace, jobs[i]);
        effects[i] := FOUND AND j.owner IS NULL AND j.body IS NOT DISTINCT FROM body_ids[i];
        IF effects[i] THEN
            l := aqworker.forget_job(l, j, moment);
        END IF;
    END LOOP;
    PERFORM aqworker.close_line(l, moment);
    stirred := aqworker.stirred_queues();
END $$;
