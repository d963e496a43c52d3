-- Version 2: named columns in place of coded numbers, with checks. The layout is described in
-- ../../sql/queries.sql. Every write of release 0.1 names a column or a table that this takes away,
-- so a process of that release that is still running can change nothing.
--
-- The tables are changed in place, so that they keep their owner and their grants.

-- name: choose_schema
-- Another schema on the search path may have a store of its own, whose domains have the same names.
SELECT set_config('search_path', relnamespace::regnamespace::text, true)
FROM pg_class WHERE oid = 'jobyard_jobs'::regclass;

-- name: drop_old_indexes
DROP INDEX jobyard_by_state, jobyard_by_prune, jobyard_by_wake, jobyard_by_expiry, jobyard_by_turn,
    jobyard_by_group, jobyard_by_width, jobyard_by_parent, jobyard_by_key, jobyard_by_label;

-- name: create_domains
-- The checks are those of domains. A table's own would be parsed again for every statement, which
-- slows a single enqueue by a tenth. Domains outlast their table, so earlier ones may be there.
DO $$ BEGIN
    DROP DOMAIN IF EXISTS
        jobyard_job_state, jobyard_job_kind, jobyard_job_pool, jobyard_group_slot,
        jobyard_stop_request, jobyard_flow_phase, jobyard_record_kind;
    CREATE DOMAIN jobyard_job_state AS text COLLATE "C" CHECK (
        VALUE IN ('ready', 'running', 'completed', 'blocked', 'scheduled', 'failed', 'cancelled')
    );
    CREATE DOMAIN jobyard_job_kind AS text
        CHECK (VALUE IN ('task', 'pipeline', 'parallel', 'parent', 'caller'));
    CREATE DOMAIN jobyard_job_pool AS text COLLATE "C"
        CHECK (VALUE IN ('serial', 'shared', 'unknown'));
    CREATE DOMAIN jobyard_group_slot AS text COLLATE "C" CHECK (VALUE IN ('held', 'waiting'));
    CREATE DOMAIN jobyard_stop_request AS text CHECK (VALUE IN ('cancel', 'remove'));
    CREATE DOMAIN jobyard_flow_phase AS text
        CHECK (VALUE IN ('starting', 'cancelling', 'retrying'));
    CREATE DOMAIN jobyard_record_kind AS text COLLATE "C"
        CHECK (VALUE IN ('step', 'ending', 'signal', 'signal_id', 'log'));
END $$;

-- name: add_columns
ALTER TABLE jobyard_jobs
    ADD size integer NOT NULL DEFAULT 0,
    ADD pending integer NOT NULL DEFAULT 0,
    ADD failures integer NOT NULL DEFAULT 0,
    ADD max_failures integer NOT NULL DEFAULT 0,
    ADD next_member integer NOT NULL DEFAULT 0,
    ADD args_size integer NOT NULL DEFAULT 0,
    ADD priority smallint NOT NULL DEFAULT 0,
    ADD is_grouped boolean NOT NULL DEFAULT FALSE,
    ADD no_prefetch boolean NOT NULL DEFAULT FALSE,
    ADD awaits_turn boolean NOT NULL DEFAULT FALSE,
    ADD holds_cause boolean NOT NULL DEFAULT FALSE,
    ADD is_throttled boolean NOT NULL DEFAULT FALSE,
    ADD has_successor boolean NOT NULL DEFAULT FALSE,
    ADD kind text NOT NULL DEFAULT 'task',
    ADD pool text NOT NULL DEFAULT 'unknown',
    ADD group_slot text,
    ADD stop_request text,
    ADD phase text,
    ADD records text,
    ADD schedule text COLLATE "C";

-- name: rewrite_jobs
-- Giving a column its type fills it, in one pass that leaves no dead rows.
ALTER TABLE jobyard_jobs
    ALTER size TYPE integer USING COALESCE((flow::jsonb -> 'size')::integer, 0),
    ALTER pending TYPE integer USING COALESCE((flow::jsonb -> 'pending')::integer, 0),
    ALTER failures TYPE integer USING COALESCE((flow::jsonb -> 'failures')::integer, 0),
    ALTER max_failures TYPE integer USING COALESCE((flow::jsonb -> 'max_failures')::integer, 0),
    ALTER next_member TYPE integer USING COALESCE((flow::jsonb -> 'cursor')::integer, 0),
    ALTER args_size TYPE integer USING length(args) / 4096 * 4096,
    ALTER priority TYPE smallint USING 100 - lane % 1000,
    ALTER is_grouped TYPE boolean USING lane >= 1000,
    ALTER no_prefetch TYPE boolean USING careful = 1,
    ALTER awaits_turn TYPE boolean USING COALESCE(gate, 0) = 1,
    ALTER holds_cause TYPE boolean USING COALESCE((flow::jsonb -> 'holds_cause')::boolean, FALSE),
    ALTER state TYPE jobyard_job_state,
    ALTER kind TYPE jobyard_job_kind USING COALESCE(flow::jsonb ->> 'kind', 'task'),
    ALTER pool TYPE jobyard_job_pool,
    ALTER group_slot TYPE jobyard_group_slot USING (ARRAY[NULL, 'held', 'waiting'])[gate],
    ALTER stop_request TYPE jobyard_stop_request USING (ARRAY['cancel', 'remove'])[stop],
    ALTER phase TYPE jobyard_flow_phase
        USING (ARRAY['starting', 'cancelling', 'retrying'])[(flow::jsonb -> 'phase')::integer + 1];

-- name: drop_old_columns
ALTER TABLE jobyard_jobs DROP lane, DROP gate, DROP stop, DROP careful, DROP flow;

-- name: rename_position
ALTER TABLE jobyard_jobs RENAME ordinal TO position;

-- name: index_by_state
CREATE INDEX jobyard_by_state ON jobyard_jobs (state, queue, is_grouped, pool, priority DESC, seq);

-- name: index_by_prune
CREATE INDEX jobyard_by_prune ON jobyard_jobs (prune_at) WHERE prune_at IS NOT NULL;

-- name: index_by_wake
CREATE INDEX jobyard_by_wake ON jobyard_jobs (wake_at, seq) WHERE wake_at IS NOT NULL;

-- name: index_by_expiry
CREATE INDEX jobyard_by_expiry ON jobyard_jobs (expires_at)
WHERE expires_at IS NOT NULL AND finished_at IS NULL;

-- name: index_by_grouped_ready
CREATE INDEX jobyard_by_grouped_ready ON jobyard_jobs (queue, pool, priority DESC, due_at, seq)
WHERE is_grouped = TRUE AND state = 'ready';

-- name: index_by_group
CREATE INDEX jobyard_by_group ON jobyard_jobs (queue, group_name, group_slot, due_at, seq)
WHERE group_slot IS NOT NULL;

-- name: index_by_wide_group
CREATE INDEX jobyard_by_wide_group ON jobyard_jobs (queue)
WHERE group_limit > 1 AND group_slot = 'waiting';

-- name: index_by_parent
CREATE INDEX jobyard_by_parent ON jobyard_jobs (parent, position) WHERE parent IS NOT NULL;

-- name: index_by_unique_key
CREATE UNIQUE INDEX jobyard_by_unique_key ON jobyard_jobs (unique_key, awaits_turn)
WHERE unique_key IS NOT NULL AND finished_at IS NULL;

-- name: index_by_label
CREATE INDEX jobyard_by_label ON jobyard_jobs (label, seq) WHERE label IS NOT NULL;

-- name: index_by_task
CREATE INDEX jobyard_by_task ON jobyard_jobs (task, seq) WHERE task <> '' AND state || '' <> 'running';

-- name: index_by_group_name
CREATE INDEX jobyard_by_group_name ON jobyard_jobs (group_name, seq) WHERE group_name <> '';

-- name: index_by_schedule
CREATE INDEX jobyard_by_schedule ON jobyard_jobs (schedule, seq) WHERE schedule IS NOT NULL;

-- name: leave_room_in_indexes
-- A claim and an ending each add an entry beside the enqueue's, and full pages would cost a drain a
-- seventh of the server's time. Only new pages get the room: the jobs so far have mostly ended.
DO $$ DECLARE name regclass; BEGIN
    FOR name IN
        SELECT indexrelid FROM pg_index JOIN pg_constraint ON conindid = indexrelid
        WHERE conrelid = 'jobyard_jobs'::regclass
            AND pg_get_constraintdef(pg_constraint.oid) IN ('PRIMARY KEY (seq)', 'UNIQUE (id)')
        UNION ALL SELECT 'jobyard_by_task'::regclass
    LOOP EXECUTE format('ALTER INDEX %s SET (fillfactor = 45)', name); END LOOP;
END $$;

-- name: rename_counts
ALTER TABLE jobyard_tallies RENAME TO jobyard_job_counts;

-- name: revoke_public_roles
-- Through these, PostgREST, Supabase and Neon let the Internet in.
DO $$ DECLARE statement text; BEGIN
    FOR statement IN
        SELECT DISTINCT format('REVOKE ALL ON %s FROM %s CASCADE', oid::regclass, role)
        FROM pg_class, aclexplode(relacl),
            COALESCE(NULLIF(grantee, 0)::regrole::text, 'PUBLIC') AS role
        WHERE oid IN (
            'jobyard_jobs'::regclass, 'jobyard_job_counts'::regclass, 'jobyard_entries'::regclass,
            pg_get_serial_sequence('jobyard_jobs', 'seq')::regclass
        ) AND grantee <> relowner AND grantor = relowner
            AND role IN ('PUBLIC', 'anon', 'anonymous', 'authenticated', 'web_anon')
    LOOP EXECUTE statement; END LOOP;
END $$;

-- name: create_records
CREATE TABLE jobyard_records (
    job bigint NOT NULL,
    created_at bigint NOT NULL,
    number integer NOT NULL,
    kind jobyard_record_kind NOT NULL,
    name text COLLATE "C" NOT NULL,
    value text NOT NULL,
    PRIMARY KEY (job, kind, name, number)
) WITH (autovacuum_vacuum_scale_factor = 0.01, vacuum_truncate = off);

-- name: copy_privileges
-- The new table gets the owner and the grants of the jobs, in place of any default privileges.
DO $$ DECLARE statement text; BEGIN
    EXECUTE format('ALTER TABLE %s OWNER TO %s', 'jobyard_records'::regclass,
        (SELECT relowner::regrole FROM pg_class WHERE oid = 'jobyard_jobs'::regclass));
    FOR statement IN
        SELECT CASE WHEN oid = 'jobyard_records'::regclass
            THEN format('REVOKE ALL ON %s FROM %s CASCADE', oid::regclass, role)
            ELSE format('GRANT %s ON %s TO %s', privilege_type, 'jobyard_records'::regclass, role) END
        FROM pg_class, aclexplode(relacl),
            COALESCE(NULLIF(grantee, 0)::regrole::text, 'PUBLIC') AS role
        WHERE oid IN ('jobyard_records'::regclass, 'jobyard_jobs'::regclass) AND grantee <> relowner
        ORDER BY oid = 'jobyard_jobs'::regclass
    LOOP EXECUTE statement; END LOOP;
END $$;

-- name: rename_entries_expiry
-- This comes last, since its lock keeps other processes from reading the version.
ALTER TABLE jobyard_entries RENAME prune_at TO expires_at;

-- name: add_entries_due
ALTER TABLE jobyard_entries ADD due_at bigint;

-- name: index_due
CREATE INDEX jobyard_due ON jobyard_entries (due_at) WHERE due_at IS NOT NULL;

-- name: copy_capacities
INSERT INTO jobyard_entries (kind, name, part, value)
SELECT 'capacity', name, '', capacity FROM (
    SELECT name,
        (value::jsonb -> 'declared') || (value::jsonb -> 'overrides') ->> 'capacity' AS capacity
    FROM jobyard_entries WHERE kind = 'queue' OFFSET 0
) AS queues WHERE capacity IS NOT NULL;

-- name: count_stored_jobs
INSERT INTO jobyard_job_counts (minute, queue, state, shard, amount)
SELECT 0, queue, 'stored', 0, COUNT(*) FROM jobyard_jobs
WHERE queue IN (SELECT name FROM jobyard_entries WHERE kind = 'capacity') GROUP BY queue;

-- name: copy_rate_windows
INSERT INTO jobyard_entries (kind, name, part, value)
SELECT 'rate', name, '', value::jsonb ->> 'window' FROM jobyard_entries
WHERE kind = 'queue' AND value LIKE '%"spent":[[%';

-- name: forget_workers
DELETE FROM jobyard_entries WHERE kind = 'worker';
