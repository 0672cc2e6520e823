-- Version 1 of the SQLite file. Times are Unix seconds.

-- Queued, delayed and running tasks. A row is ready when it is due and has no owner.
CREATE TABLE messages (
    id      INTEGER PRIMARY KEY AUTOINCREMENT,  -- never reused, so a stale receipt matches nothing
    ns      TEXT NOT NULL,
    queue   TEXT NOT NULL,
    track   TEXT NOT NULL,
    due     REAL NOT NULL,
    owner   TEXT,
    crashes INTEGER NOT NULL DEFAULT 0,
    body    BLOB NOT NULL
);
CREATE INDEX messages_waiting ON messages (ns, queue, track, due) WHERE owner IS NULL;
CREATE INDEX messages_held ON messages (owner) WHERE owner IS NOT NULL;

-- A lease whose `expires` is infinite lasts while its owner has the lock on its file in the folder
-- FILE-leases. A lease with a topic and a name is a place on that topic's roster.
CREATE TABLE leases (
    owner   TEXT PRIMARY KEY,
    expires REAL NOT NULL,
    topic   TEXT,
    name    TEXT
);

CREATE TABLE dead (
    id      INTEGER PRIMARY KEY AUTOINCREMENT,
    ns      TEXT NOT NULL,
    queue   TEXT NOT NULL,
    expires REAL NOT NULL,
    letter  BLOB NOT NULL
);
CREATE INDEX dead_by_queue ON dead (ns, queue);
CREATE INDEX dead_expiry ON dead (expires);

CREATE TABLE broadcasts (
    id      INTEGER PRIMARY KEY AUTOINCREMENT,  -- consecutive, so a listener can tell a gap
    topic   TEXT NOT NULL,
    expires REAL NOT NULL,
    body    BLOB NOT NULL
);
CREATE INDEX broadcasts_expiry ON broadcasts (expires);

CREATE TABLE jobs (
    ns      TEXT NOT NULL,
    id      TEXT NOT NULL,
    token   TEXT NOT NULL,
    step    INTEGER NOT NULL,
    final   INTEGER NOT NULL,
    expires REAL NOT NULL,
    body    BLOB NOT NULL,
    PRIMARY KEY (ns, id)
);
CREATE INDEX jobs_expiry ON jobs (expires);

-- Keys that expire. Under the ns NAMESPACE:claims:QUEUE they are not revocations, but the queue's
-- unfinished jobs that have a chosen id or a unique key.
CREATE TABLE revocations (
    ns      TEXT NOT NULL,
    key     TEXT NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (ns, key)
);
CREATE INDEX revocations_expiry ON revocations (expires);

-- The last tick of each schedule.
CREATE TABLE serials (
    ns      TEXT NOT NULL,
    key     TEXT NOT NULL,
    serial  INTEGER NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (ns, key)
);

-- A fan-in's count, and its members' results.
CREATE TABLE joins (
    ns      TEXT NOT NULL,
    key     TEXT NOT NULL,
    count   INTEGER NOT NULL,
    bytes   INTEGER NOT NULL,
    closer  TEXT,
    expires REAL NOT NULL,
    PRIMARY KEY (ns, key)
);
CREATE INDEX joins_expiry ON joins (expires);
CREATE TABLE results (
    ns      TEXT NOT NULL,
    key     TEXT NOT NULL,
    member  TEXT NOT NULL,
    expires REAL NOT NULL,
    result  BLOB NOT NULL,
    PRIMARY KEY (ns, key, member)
);
CREATE INDEX results_expiry ON results (expires);

-- How release 0.1 kept limits. Its senders cannot write to a file that lacks these tables. Workers
-- move the jobs in `waiters` to `keyed_jobs`, and the other rows expire.
CREATE TABLE permits (
    ns      TEXT NOT NULL,
    key     TEXT NOT NULL,
    holder  TEXT NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (ns, key, holder)
);
CREATE TABLE waiters (
    ns      TEXT NOT NULL,
    ticket  TEXT NOT NULL,
    key     TEXT NOT NULL,
    size    INTEGER NOT NULL,
    queue   TEXT NOT NULL,
    rank    REAL NOT NULL,
    payload BLOB NOT NULL,
    PRIMARY KEY (ns, ticket)
);
CREATE INDEX waiters_in_line ON waiters (ns, key, rank);
CREATE INDEX waiters_by_queue ON waiters (ns, queue);
CREATE TABLE paces (
    ns      TEXT NOT NULL,
    key     TEXT NOT NULL,
    start   REAL NOT NULL,
    line    REAL NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (ns, key)
);

-- Ids start from the time in microseconds, so none repeats those of a deleted file at this path.
INSERT INTO sqlite_sequence (name, seq)
SELECT column1, CAST((julianday('now') - 2440587.5) * 86400e6 AS INTEGER)
FROM (VALUES ('messages'), ('dead'), ('broadcasts'));
