-- The members of joins, in the order of their arrival. Each row has its join's totals so far. One
-- row of totals would be slower to find with each update, for as long as an old snapshot is held.
-- A join lasts as long as its last row, and the sweeper keeps the earlier rows until then.
CREATE TABLE aqworker.join_members (
    expires timestamptz NOT NULL,
    count   bigint NOT NULL,
    bytes   bigint NOT NULL,
    ns      text COLLATE "C" NOT NULL,
    key     bytea NOT NULL,
    member  bytea NOT NULL,
    closer  bytea,
    result  bytea NOT NULL,
    PRIMARY KEY (ns, key, member)
);
CREATE INDEX join_members_in_order ON aqworker.join_members (ns, key, count);
CREATE INDEX join_members_expiry ON aqworker.join_members (expires);

-- Returns a locked join's last row, or NULL. It deletes a join that has expired.
CREATE FUNCTION aqworker.last_member(namespace text, join_key bytea)
RETURNS aqworker.join_members LANGUAGE plpgsql AS $$
DECLARE
    last aqworker.join_members;
BEGIN
    SELECT * INTO last FROM aqworker.join_members
    WHERE ns = namespace AND key = join_key ORDER BY count DESC LIMIT 1;
    IF last.expires <= clock_timestamp() THEN
        DELETE FROM aqworker.join_members WHERE ns = namespace AND key = join_key;
        RETURN NULL;
    END IF;
    RETURN last;
END $$;

-- Adds members' results to joins. Returns for each whether it is the closer, and the totals.
-- A member counts once, and only the one that completed the count is ever the closer.
CREATE FUNCTION aqworker.join_results(
    namespace text, keys bytea[], members bytea[], results bytea[],
    expected bigint[], max_bytes bigint[], open_ttls float8[], closed_ttls float8[]
) RETURNS TABLE (closed boolean, total_count bigint, total_bytes bigint, ttl float8)
LANGUAGE plpgsql SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    m record;
    last aqworker.join_members;
    next aqworker.join_members;
BEGIN
    PERFORM aqworker.lock_keys('joins', namespace, ARRAY(SELECT encode(unnest(keys), 'hex')));
    FOR m IN
        SELECT * FROM unnest(keys, members, results, expected, max_bytes, open_ttls, closed_ttls)
            AS m (key, member, result, expected, max_bytes, open_ttl, closed_ttl)
    LOOP
        last := aqworker.last_member(namespace, m.key);
        next.ns := namespace;
        next.key := m.key;
        next.member := m.member;
        next.count := coalesce(last.count, 0) + 1;
        next.bytes := coalesce(last.bytes, 0) + length(m.result);
        next.result := CASE WHEN next.bytes <= m.max_bytes THEN m.result ELSE '' END;
        next.closer := CASE WHEN next.count = m.expected THEN m.member ELSE last.closer END;
        next.expires := aqworker.expiry(
            clock_timestamp(), CASE WHEN next.closer IS NULL THEN m.open_ttl ELSE m.closed_ttl END
        );
        IF next.closer IS NULL OR m.closed_ttl >= m.open_ttl THEN
            next.expires := greatest(next.expires, last.expires);
        END IF;
        INSERT INTO aqworker.join_members VALUES (next.*) ON CONFLICT DO NOTHING;
        IF NOT FOUND THEN
            next := last;
        ELSIF next.expires < last.expires THEN
            UPDATE aqworker.join_members SET expires = next.expires
            WHERE ns = namespace AND key = m.key;
        END IF;

        closed := next.closer IS NOT DISTINCT FROM m.member;
        total_count := next.count;
        total_bytes := next.bytes;
        ttl := date_part('epoch', next.expires - clock_timestamp());
        RETURN NEXT;
    END LOOP;
END $$;

-- Keeps joins for at least a lifetime. A missing one gets a row with the count 0, and no member.
CREATE FUNCTION aqworker.prolong_joins(namespace text, keys bytea[], ttl float8)
RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    ending timestamptz := aqworker.expiry(clock_timestamp(), ttl);
    nobody CONSTANT bytea := decode('ff', 'hex');  -- which is not UTF-8
    join_key bytea;
    last aqworker.join_members;
BEGIN
    PERFORM aqworker.lock_keys('joins', namespace, ARRAY(SELECT encode(unnest(keys), 'hex')));
    FOREACH join_key IN ARRAY keys LOOP
        last := aqworker.last_member(namespace, join_key);
        CONTINUE WHEN last.expires >= ending;
        INSERT INTO aqworker.join_members (ns, key, member, count, bytes, result, expires)
        VALUES (namespace, join_key, coalesce(last.member, nobody), 0, 0, '', ending)
        ON CONFLICT (ns, key, member) DO UPDATE SET expires = ending;
    END LOOP;
END $$;

CREATE FUNCTION aqworker.joined(namespace text, join_key bytea)
RETURNS TABLE (name bytea, body bytea) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY
    SELECT member, result FROM aqworker.join_members
    WHERE ns = namespace AND key = join_key AND count > 0;
END $$;

CREATE FUNCTION aqworker.join_expiry(namespace text, join_key bytea)
RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT expires FROM aqworker.join_members WHERE ns = namespace AND key = join_key
    ORDER BY count DESC LIMIT 1
$$;
