-- The queues that are paused. A file that lacks this table gets it when it is opened.

CREATE TABLE paused_queues (
    ns    TEXT NOT NULL,
    queue TEXT NOT NULL,
    PRIMARY KEY (ns, queue)
);
