-- Saved schedules. Times are Unix ms.
CREATE TABLE schedules (
    ns          TEXT NOT NULL,
    name        TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    next        INTEGER NOT NULL,  -- every tick before it has been sent or skipped
    due         INTEGER NOT NULL,  -- when a scheduler is to look at it
    last        INTEGER NOT NULL,  -- the last tick that was sent, or 0
    body        BLOB NOT NULL,
    PRIMARY KEY (ns, name)
);
CREATE INDEX schedules_by_time ON schedules (ns, due, name);
