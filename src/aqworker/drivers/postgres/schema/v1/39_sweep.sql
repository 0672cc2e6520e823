-- Deletes a table's rows that have expired since a time, in every namespace, for about 50 ms.
-- Returns the time up to which none is left, and whether there are more. It passes over locked
-- rows, and returns no time if another process is sweeping the table.
CREATE FUNCTION aqworker.sweep(
    swept text, since timestamptz, OUT reached timestamptz, OUT more boolean
) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    chunk CONSTANT integer := 250;
    picked tid[];
BEGIN
    more := false;
    IF NOT pg_try_advisory_xact_lock(hashtext('aqworker.sweep'), hashtext(swept)) THEN
        RETURN;
    END IF;
    reached := since;
    LOOP
        EXECUTE format(
            'SELECT array_agg(ctid), max(%2$I) FROM ('
            '    SELECT ctid, %2$I FROM aqworker.%1$I WHERE %2$I BETWEEN $1 AND $2'
            '    ORDER BY %2$I LIMIT $3 FOR UPDATE SKIP LOCKED'
            ') AS due',
            swept, CASE swept WHEN 'entries' THEN 'sweep_at' ELSE 'expires' END
        ) INTO picked, reached USING reached, moment, chunk;
        EXIT WHEN picked IS NULL;
        -- Those that have yet to expire get a new ctid, and so are not deleted.
        IF swept = 'entries' THEN
            UPDATE aqworker.entries SET sweep_at = expires
            WHERE ctid = ANY (picked) AND expires > moment;
        ELSIF swept = 'join_members' THEN
            UPDATE aqworker.join_members AS m SET expires = aqworker.join_expiry(m.ns, m.key)
            WHERE ctid = ANY (picked) AND aqworker.join_expiry(m.ns, m.key) > moment;
        END IF;
        EXECUTE format('DELETE FROM aqworker.%I WHERE ctid = ANY ($1)', swept) USING picked;
        EXIT WHEN cardinality(picked) < chunk;
        more := clock_timestamp() - moment > interval '50 ms';
        IF more THEN
            RETURN;
        END IF;
    END LOOP;
    reached := moment - interval '1 second';  -- for rows that are yet to be committed
END $$;

-- Like sweep, for journals with their lines and items. A long stream may take several calls.
CREATE FUNCTION aqworker.sweep_journals(since timestamptz, OUT reached timestamptz, OUT more boolean)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    chunk CONSTANT integer := 10000;
    j record;
    items bigint;
BEGIN
    more := false;
    IF NOT pg_try_advisory_xact_lock(hashtext('aqworker.sweep'), hashtext('journals')) THEN
        RETURN;
    END IF;
    FOR j IN
        SELECT ctid, id, expires, sweep_at, swept_items FROM aqworker.journals
        WHERE sweep_at BETWEEN since AND moment ORDER BY sweep_at FOR UPDATE SKIP LOCKED
    LOOP
        reached := j.sweep_at;
        more := clock_timestamp() - moment > interval '50 ms';
        EXIT WHEN more;
        IF j.expires > moment THEN
            UPDATE aqworker.journals SET sweep_at = expires WHERE ctid = j.ctid;
            CONTINUE;
        END IF;
        DELETE FROM aqworker.journal_items WHERE journal = j.id AND count > j.swept_items
            AND count <= j.swept_items + chunk;
        GET DIAGNOSTICS items = ROW_COUNT;
        more := items = chunk;
        IF more THEN
            UPDATE aqworker.journals SET swept_items = swept_items + chunk WHERE ctid = j.ctid;
            EXIT;
        END IF;
        DELETE FROM aqworker.journal_lines WHERE journal = j.id;
        DELETE FROM aqworker.journals WHERE ctid = j.ctid;
    END LOOP;
    IF NOT more THEN
        reached := moment - interval '1 second';
    END IF;
END $$;
