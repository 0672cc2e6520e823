-- Ids start from the time in microseconds, so none repeats those of a schema that was dropped.
-- Otherwise a worker's late ack, or a relay's late delete, would remove a new task.
SELECT setval(
    pg_get_serial_sequence('aqworker.' || name, 'id'),
    CAST(date_part('epoch', clock_timestamp()) * 1e6 AS bigint)
)
FROM unnest(ARRAY['messages', 'dead', 'outbox']) AS name;
