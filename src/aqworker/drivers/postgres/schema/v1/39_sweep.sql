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
        IF swept = 'entries' THEN
            -- Those that have yet to expire get a new ctid, and so are not deleted.
            UPDATE aqworker.entries SET sweep_at = expires
            WHERE ctid = ANY (picked) AND expires > moment;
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

-- Looks at one gate that has been due for an hour, as in a namespace that is out of use.
-- Its lapsed reservations go, and if the gate is then empty, it expires.
CREATE FUNCTION aqworker.sweep_gates(since timestamptz, OUT reached timestamptz, OUT more boolean)
LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    long_ago timestamptz := clock_timestamp() - interval '1 hour';
    g aqworker.gates;
BEGIN
    SELECT * INTO g FROM aqworker.gates WHERE due BETWEEN since AND long_ago ORDER BY due LIMIT 1;
    more := FOUND;
    reached := coalesce(g.due, long_ago);
    IF more THEN
        PERFORM aqworker.lock_keys('gates', g.ns, ARRAY[g.key]);
        PERFORM aqworker.save_gate(aqworker.load_gate(g.ns, g.key));
    END IF;
END $$;
