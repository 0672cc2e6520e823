-- The tables of durable jobs. A file that lacks them gets them when it is opened. They leave its
-- version as it is, since a release that does not know them can still use the rest.

CREATE TABLE journals (
    ns           TEXT NOT NULL,
    key          TEXT NOT NULL,
    job          TEXT NOT NULL,     -- empty while it has only posts
    turn         INTEGER NOT NULL,
    crashes      INTEGER NOT NULL,
    run          TEXT NOT NULL,     -- empty while it has no holder
    entries      INTEGER NOT NULL,
    entry_bytes  INTEGER NOT NULL,
    items        INTEGER NOT NULL,
    item_bytes   INTEGER NOT NULL,
    news         INTEGER NOT NULL,  -- grows whenever its followers are to be told
    ended        INTEGER NOT NULL,
    lost_entries INTEGER NOT NULL,  -- it has ended without its entries
    expires      REAL NOT NULL,
    PRIMARY KEY (ns, key)
);
CREATE INDEX journals_expiry ON journals (expires);

-- Entries, and the items of streams. They last as long as their journal.
CREATE TABLE journal_lines (
    ns       TEXT NOT NULL,
    key      TEXT NOT NULL,
    list     TEXT NOT NULL,  -- 'entries' or 'items'
    position INTEGER NOT NULL,
    id       TEXT,           -- an item has none
    body     BLOB NOT NULL,
    PRIMARY KEY (ns, key, list, position)
);
CREATE UNIQUE INDEX journal_lines_by_id ON journal_lines (ns, key, id) WHERE id IS NOT NULL;

-- The next message of each suspended job. Once it is `leased`, `due` is when the lease ends.
-- A row with an empty `queue` is a reminder.
CREATE TABLE suspensions (
    ns      TEXT NOT NULL,
    key     TEXT NOT NULL,
    job     TEXT NOT NULL,
    turn    INTEGER NOT NULL,
    queue   TEXT NOT NULL,
    due     REAL NOT NULL,
    leased  INTEGER NOT NULL,
    payload BLOB NOT NULL,
    PRIMARY KEY (ns, key)
);
CREATE INDEX suspensions_by_time ON suspensions (ns, due);
CREATE INDEX suspensions_by_queue ON suspensions (ns, queue);

CREATE TABLE suspension_tags (
    ns  TEXT NOT NULL,
    key TEXT NOT NULL,
    tag TEXT NOT NULL,
    PRIMARY KEY (ns, key, tag)
);
CREATE INDEX suspension_tags_by_tag ON suspension_tags (ns, tag, key);
CREATE TRIGGER tags_go_with_their_suspension AFTER DELETE ON suspensions BEGIN
    DELETE FROM suspension_tags WHERE ns = old.ns AND key = old.key;
END;
