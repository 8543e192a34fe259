-- Rows are appended in rowid order, so a claim dirties one random page, in the index of ids, and a completion none.
-- The blobs come last, so that a row's times can be read without its overflow pages.
CREATE TABLE IF NOT EXISTS "{name}" (
    id BLOB NOT NULL UNIQUE,
    owner BLOB NOT NULL,
    lease_until INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    head BLOB NOT NULL,
    result BLOB
);
CREATE INDEX IF NOT EXISTS "{name}_done" ON "{name}" (expires_at) WHERE result IS NOT NULL;
CREATE INDEX IF NOT EXISTS "{name}_open" ON "{name}" (expires_at) WHERE result IS NULL;
