-- Joins and schedules are read and then changed, and may have no row to lock. So each is guarded
-- by an advisory lock, which lasts until the statement's transaction ends. The keys of a kind share
-- 64 locks, so that a large batch cannot fill the server's lock table.

-- Takes the locks of these keys, in one order.
CREATE FUNCTION aqworker.lock_keys(kind text, namespace text, keys text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('aqworker.' || kind), stripe)
    FROM (SELECT DISTINCT hashtext(namespace || key) & 63 FROM unnest(keys) AS key) AS s (stripe)
    ORDER BY stripe;
END $$;
