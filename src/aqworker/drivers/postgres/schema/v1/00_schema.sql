CREATE SCHEMA IF NOT EXISTS aqworker;

CREATE TABLE aqworker.migrations (
    version integer PRIMARY KEY,
    applied timestamptz NOT NULL DEFAULT now()
);
INSERT INTO aqworker.migrations (version) VALUES (1);
