-- Version 1. The layout is described in ../statements.py, and the columns in transactional/rows.py.
-- Large columns come last, so that reading the others never follows an overflow chain.

CREATE TABLE {jobs} (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    state TEXT NOT NULL,
    queue TEXT NOT NULL,
    lane INTEGER NOT NULL,
    task TEXT NOT NULL,
    token TEXT,
    gate INTEGER,
    stop INTEGER NOT NULL DEFAULT 0,
    careful INTEGER NOT NULL DEFAULT 0,
    attempts INTEGER NOT NULL DEFAULT 0,
    rescues INTEGER NOT NULL DEFAULT 0,
    delay INTEGER NOT NULL DEFAULT 0,
    created_at INTEGER NOT NULL,
    due_at INTEGER,
    wake_at INTEGER,
    started_at INTEGER,
    lease_until INTEGER,
    finished_at INTEGER,
    expires_at INTEGER,
    prune_at INTEGER,
    group_name TEXT,
    group_limit INTEGER NOT NULL DEFAULT 1,
    unique_key TEXT,
    parent TEXT,
    ordinal INTEGER NOT NULL DEFAULT 0,
    flow TEXT,
    cause TEXT,
    label TEXT,
    description TEXT,
    options TEXT,
    notes TEXT,
    progress TEXT,
    follow_ups TEXT,
    errors TEXT,
    result TEXT,
    args TEXT NOT NULL
);

CREATE INDEX "{namespace}_by_state" ON {jobs} (state, queue, lane);
CREATE INDEX "{namespace}_by_prune" ON {jobs} (prune_at) WHERE prune_at IS NOT NULL;
CREATE INDEX "{namespace}_by_wake" ON {jobs} (wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX "{namespace}_by_expiry" ON {jobs} (expires_at)
    WHERE expires_at IS NOT NULL AND finished_at IS NULL;
CREATE INDEX "{namespace}_by_turn" ON {jobs} (queue, lane, due_at)
    WHERE lane >= 1000 AND state = 'ready';
CREATE INDEX "{namespace}_by_group" ON {jobs} (queue, group_name, gate, due_at)
    WHERE group_name IS NOT NULL AND gate IS NOT NULL;
CREATE INDEX "{namespace}_by_width" ON {jobs} (queue) WHERE group_limit > 1 AND gate = 3;
CREATE INDEX "{namespace}_by_parent" ON {jobs} (parent, ordinal) WHERE parent IS NOT NULL;
CREATE UNIQUE INDEX "{namespace}_by_key" ON {jobs} (unique_key)
    WHERE unique_key IS NOT NULL AND finished_at IS NULL;
CREATE INDEX "{namespace}_by_label" ON {jobs} (label) WHERE label IS NOT NULL;

CREATE TABLE {tallies} (
    minute INTEGER NOT NULL,
    queue TEXT NOT NULL,
    state TEXT NOT NULL,
    shard INTEGER NOT NULL,
    amount INTEGER NOT NULL,
    PRIMARY KEY (minute, queue, state, shard)
) WITHOUT ROWID;

CREATE TABLE {entries} (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    part TEXT NOT NULL,
    prune_at INTEGER,
    value TEXT NOT NULL,
    PRIMARY KEY (kind, name, part)
) WITHOUT ROWID;

CREATE INDEX "{namespace}_stale" ON {entries} (prune_at) WHERE prune_at IS NOT NULL;

INSERT INTO {entries} (kind, name, part, value) VALUES ('schema', 'version', '', '1');
