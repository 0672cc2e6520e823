-- The queues that are paused. A row lasts until its queue is resumed.
CREATE TABLE aqworker.paused_queues (
    ns    text COLLATE "C" NOT NULL,
    queue bytea NOT NULL,
    PRIMARY KEY (ns, queue)
);
