-- Keyed jobs. drivers/waitlists.py explains sequences, lines, rounds and gates. A file that lacks
-- these tables gets them when it is opened.

CREATE TABLE keyed_jobs (
    id          INTEGER PRIMARY KEY,  -- the order of putting
    ns          TEXT NOT NULL,
    job         TEXT NOT NULL,
    queue       TEXT NOT NULL,
    sequence    TEXT NOT NULL,
    track       TEXT NOT NULL,
    task        TEXT NOT NULL,
    limit_key   TEXT NOT NULL,
    fair_key    TEXT NOT NULL,
    priority    INTEGER NOT NULL,
    turn        INTEGER NOT NULL,
    stage       TEXT NOT NULL,        -- behind, delayed, ready, held or aside
    due         REAL NOT NULL,        -- when its delay ends
    since       REAL NOT NULL,        -- when it is or was due, which only operators read
    latest      REAL,                 -- the bound on `due`, while later jobs may be merged into it
    merged      INTEGER NOT NULL,
    round       INTEGER NOT NULL,     -- 0 is ahead
    crashes     INTEGER NOT NULL,
    -- The hold. A held job has no owner from its holder's eviction until it is put back.
    owner       TEXT,
    hold_turn   INTEGER,
    hold_number INTEGER,
    gate        TEXT,
    start       REAL,                 -- its start under a rate, by the steady clock
    next_start  REAL,                 -- what that made the gate's next start
    body        BLOB NOT NULL,
    UNIQUE (ns, job)
);
CREATE INDEX keyed_jobs_in_sequence ON keyed_jobs (ns, queue, sequence);
CREATE INDEX keyed_jobs_delayed ON keyed_jobs (ns, queue, due) WHERE stage = 'delayed';
CREATE INDEX keyed_jobs_by_time ON keyed_jobs (ns, queue, since) WHERE stage != 'aside';
CREATE INDEX keyed_jobs_in_line ON keyed_jobs
    (ns, queue, track, task, limit_key, priority DESC, round) WHERE stage = 'ready';
CREATE INDEX keyed_jobs_by_fair_key ON keyed_jobs
    (ns, queue, track, task, limit_key, priority, fair_key, round) WHERE stage = 'ready';
CREATE INDEX keyed_jobs_by_owner ON keyed_jobs (owner, ns) WHERE stage = 'held';
CREATE INDEX keyed_jobs_by_gate ON keyed_jobs (gate) WHERE gate IS NOT NULL;

-- The tags of each job's present turn.
CREATE TABLE keyed_tags (
    ns  TEXT NOT NULL,
    job TEXT NOT NULL,
    tag TEXT NOT NULL,
    PRIMARY KEY (ns, job, tag)
);
CREATE INDEX keyed_tags_by_tag ON keyed_tags (ns, tag);
CREATE TRIGGER keyed_turn_ended AFTER DELETE ON keyed_jobs BEGIN
    DELETE FROM keyed_tags WHERE ns = old.ns AND job = old.job;
END;

-- One row for each line that has ready jobs. Times are by the steady clock.
CREATE TABLE keyed_lines (
    place      INTEGER PRIMARY KEY,  -- a line that goes to the back gets a new one
    ns         TEXT NOT NULL,
    queue      TEXT NOT NULL,
    track      TEXT NOT NULL,
    task       TEXT NOT NULL,
    limit_key  TEXT NOT NULL,
    due        REAL NOT NULL DEFAULT 0,  -- 0 once it is due
    gate       TEXT,                     -- the gate that has turned it away
    ticket     INTEGER,                  -- its order among the lines that wait for room there
    kept_until REAL,                     -- until when that gate keeps room for it
    UNIQUE (ns, queue, track, task, limit_key)
);
CREATE INDEX keyed_lines_by_due ON keyed_lines (ns, queue, track, due);
CREATE INDEX keyed_lines_by_gate ON keyed_lines (gate, ticket) WHERE gate IS NOT NULL;

-- The gates that a rate or RateLimited keeps shut. A gate is named NAMESPACE:LIMIT:KEY. Times are
-- by the steady clock.
CREATE TABLE keyed_paces (
    gate       TEXT PRIMARY KEY,
    next_start REAL NOT NULL,
    held_back  REAL NOT NULL,
    expires    REAL NOT NULL
);
CREATE INDEX keyed_paces_expiry ON keyed_paces (expires);

-- The steady clock's last reading, and the host's two clocks at that moment.
CREATE TABLE steady_clock (
    id        INTEGER PRIMARY KEY CHECK (id = 1),
    reading   REAL NOT NULL,
    wall      REAL NOT NULL,
    monotonic REAL NOT NULL
);

-- How many jobs each queue has at each stage, so that counting reads no jobs.
CREATE TABLE keyed_counts (
    ns    TEXT NOT NULL,
    queue TEXT NOT NULL,
    stage TEXT NOT NULL,
    jobs  INTEGER NOT NULL,
    PRIMARY KEY (ns, queue, stage)
) WITHOUT ROWID;
CREATE TRIGGER keyed_job_added AFTER INSERT ON keyed_jobs BEGIN
    INSERT INTO keyed_counts VALUES (new.ns, new.queue, new.stage, 1)
    ON CONFLICT DO UPDATE SET jobs = jobs + 1;
END;
CREATE TRIGGER keyed_job_moved AFTER UPDATE OF queue, stage ON keyed_jobs BEGIN
    INSERT INTO keyed_counts VALUES (new.ns, new.queue, new.stage, 1)
    ON CONFLICT DO UPDATE SET jobs = jobs + 1;
    UPDATE keyed_counts SET jobs = jobs - 1
    WHERE ns = old.ns AND queue = old.queue AND stage = old.stage;
END;
CREATE TRIGGER keyed_job_removed AFTER DELETE ON keyed_jobs BEGIN
    UPDATE keyed_counts SET jobs = jobs - 1
    WHERE ns = old.ns AND queue = old.queue AND stage = old.stage;
END;
CREATE TRIGGER keyed_count_emptied AFTER UPDATE ON keyed_counts WHEN new.jobs = 0 BEGIN
    DELETE FROM keyed_counts WHERE ns = new.ns AND queue = new.queue AND stage = new.stage;
END;
