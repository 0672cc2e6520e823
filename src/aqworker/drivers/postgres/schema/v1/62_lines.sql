-- The lines of keyed jobs. A statement has one line open at a time, which it passes along as `l`
-- and closes at its end. So a batch of jobs for one line writes that line once.

CREATE FUNCTION aqworker.close_line(l aqworker.keyed_lines, moment float8)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF l.key IS NULL THEN
        RETURN;
    ELSIF l.tiers = '{}' THEN
        IF l.gate IS NOT NULL THEN
            PERFORM aqworker.leave_gate(l, moment);
        END IF;
        l.gate := NULL;
        l.due := NULL;
        l.expires := aqworker.idle_expiry(moment);
    ELSIF l.due IS NULL THEN
        l.due := moment;
        l.expires := NULL;
        PERFORM aqworker.stir(l.queue);
    END IF;
    DELETE FROM aqworker.keyed_lines WHERE ns = l.ns AND key = l.key AND version = l.version;
    l.version := nextval('aqworker.keyed_numbers');
    INSERT INTO aqworker.keyed_lines VALUES (l.*);
END $$;

-- Opens a job's line, in place of the one that is open.
CREATE FUNCTION aqworker.open_line(
    INOUT l aqworker.keyed_lines, j aqworker.keyed_jobs, moment float8
) LANGUAGE plpgsql AS $$
DECLARE
    line_key text COLLATE "C" := concat_ws(chr(10), j.queue, j.track, j.task, j.limit_key);
BEGIN
    IF l.key = line_key THEN
        RETURN;
    END IF;
    PERFORM aqworker.close_line(l, moment);
    SELECT * INTO l FROM aqworker.keyed_lines WHERE ns = j.ns AND key = line_key
    ORDER BY version DESC LIMIT 1;
    IF NOT FOUND THEN
        l := ROW(0, NULL, NULL, j.ns, line_key, j.queue, j.track, j.task, j.limit_key, NULL, '{}');
    END IF;
END $$;

-- Writes a job's row. A job with no stage is new.
CREATE FUNCTION aqworker.save_job(j aqworker.keyed_jobs, new_stage aqworker.stage)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF j.stage IS NOT NULL THEN
        DELETE FROM aqworker.keyed_jobs
        WHERE ns = j.ns AND queue = j.queue AND sequence = j.sequence AND place = j.place;
    END IF;
    j.stage := new_stage;
    IF new_stage <> 'ready' THEN
        j.tier := NULL;
        j.round := NULL;
    END IF;
    IF new_stage <> 'held' THEN
        j.owner := NULL;
        j.gate := NULL;
        j.next := NULL;
    END IF;
    INSERT INTO aqworker.keyed_jobs VALUES (j.*);
END $$;

-- Saves a job that no other is before in its sequence: as delayed, or else in its line.
CREATE FUNCTION aqworker.line_up(
    INOUT l aqworker.keyed_lines, j aqworker.keyed_jobs, ahead boolean, moment float8
) LANGUAGE plpgsql AS $$
DECLARE
    its_rank bigint := -2 * j.priority::bigint - ahead::integer;
    i integer := 1;
    t aqworker.tier;
BEGIN
    IF j.due > moment AND NOT ahead THEN
        PERFORM aqworker.save_job(j, 'delayed'), aqworker.stir(j.queue);
        RETURN;
    END IF;
    l := aqworker.open_line(l, j, moment);
    WHILE (l.tiers[i]).rank < its_rank LOOP
        i := i + 1;
    END LOOP;
    t := l.tiers[i];
    IF t.rank IS DISTINCT FROM its_rank THEN
        t := ROW(its_rank, nextval('aqworker.keyed_numbers'), (NOT ahead)::integer, j.place);
        l.tiers := l.tiers[1 : i - 1] || t || l.tiers[i : ];
        j.round := t.round;
    ELSIF ahead THEN
        t.place := least(t.place, j.place);
        l.tiers[i] := t;
        j.round := 0;
    ELSE
        j.round := 1 + coalesce((
            SELECT round FROM aqworker.keyed_jobs
            WHERE tier = t.id AND fair_key = j.fair_key AND round > 0 AND round >= t.round
            ORDER BY round DESC LIMIT 1
        ), t.round);
    END IF;
    j.tier := t.id;
    PERFORM aqworker.save_job(j, 'ready');
END $$;

-- Takes a job out of its line, if it is in one. The caller then saves or deletes the job.
CREATE FUNCTION aqworker.fall_out(
    INOUT l aqworker.keyed_lines, j aqworker.keyed_jobs, moment float8
) LANGUAGE plpgsql AS $$
DECLARE
    t aqworker.tier;
BEGIN
    IF j.stage <> 'ready' THEN
        RETURN;
    END IF;
    l := aqworker.open_line(l, j, moment);
    FOR i IN 1 .. cardinality(l.tiers) LOOP
        t := l.tiers[i];
        CONTINUE WHEN t.place <> j.place;
        SELECT round, place INTO t.round, t.place FROM aqworker.keyed_jobs
        WHERE stage = 'ready' AND tier = t.id AND (round, place) > (j.round, j.place)
        ORDER BY round, place LIMIT 1;
        IF FOUND THEN
            l.tiers[i] := t;
        ELSE
            l.tiers := l.tiers[1 : i - 1] || l.tiers[i + 1 : ];
        END IF;
        RETURN;
    END LOOP;
END $$;
