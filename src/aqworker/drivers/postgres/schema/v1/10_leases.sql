-- One row for each live consumer, holder of permits and member of a roster.
CREATE TABLE aqworker.leases (
    owner   text PRIMARY KEY,
    ns      text NOT NULL,
    expires timestamptz NOT NULL,
    topic   text,
    name    text
);
