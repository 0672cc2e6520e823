-- The list of jobs. drivers/history.py says what the indexes are. Times of enqueue are Unix
-- microseconds.

ALTER TABLE jobs ADD COLUMN listed TEXT;  -- the index, unless it is that of failures
ALTER TABLE jobs ADD COLUMN sent INTEGER;
CREATE INDEX jobs_listed ON jobs (ns, listed, sent, id) WHERE listed IS NOT NULL;

-- The index of failures. Its rows are narrow, so that a search reads no tracebacks.
CREATE TABLE failures (
    ns      TEXT NOT NULL,
    sent    INTEGER NOT NULL,
    id      TEXT NOT NULL,
    key     TEXT NOT NULL,  -- the id of the row in `jobs`
    expires REAL NOT NULL,
    text    BLOB NOT NULL,
    PRIMARY KEY (ns, sent, id, key)
);
CREATE INDEX failures_expiry ON failures (expires);

-- The large arguments of jobs that have ended, in the order of their ending.
CREATE TABLE retired_arguments (
    ns      TEXT NOT NULL,
    name    TEXT NOT NULL,
    start   INTEGER NOT NULL,  -- how many bytes were counted before these
    size    INTEGER NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (ns, name)
);
CREATE INDEX retired_arguments_in_order ON retired_arguments (ns, start);
CREATE INDEX retired_arguments_expiry ON retired_arguments (expires);
