-- PostgreSQL's own statements. The layout and the conventions are in ../sql/queries.sql.
--
-- PostgreSQL takes no hints, and a queue's statistics are always stale. So `set_up` turns off every
-- plan but an index scan, and `state || ''` keeps a look-up by key away from by_state. No statement
-- joins the jobs to its batch: it finds them by key, and looks each one up in the batch.

-- name: set_up
-- It runs once in a session that is Jobyard's own. A pooler passes its sessions on, so there it
-- opens each transaction, and :is_local makes the settings end with that.
SELECT
    -- This is shorter than the server's search for deadlocks, and than a caller's transaction.
    set_config('lock_timeout', '100ms', :is_local),
    set_config('synchronous_commit', CASE current_setting('synchronous_commit')
        WHEN 'off' THEN 'on' WHEN 'local' THEN 'on' ELSE current_setting('synchronous_commit') END,
        :is_local),
    -- These two end the transaction of a frozen client. Other systems log that they lack the second.
    set_config('idle_in_transaction_session_timeout', :frozen_after, :is_local),
    CASE WHEN strpos(version(), 'linux') > 0
        THEN set_config('tcp_user_timeout', :frozen_after, :is_local) END,
    set_config('enable_seqscan', 'off', :is_local),
    set_config('enable_bitmapscan', 'off', :is_local),
    set_config('enable_hashjoin', 'off', :is_local),
    set_config('enable_mergejoin', 'off', :is_local),
    set_config('enable_sort', 'off', :is_local),
    set_config('enable_incremental_sort', 'off', :is_local),
    set_config('jit', 'off', :is_local),
    set_config('max_parallel_workers_per_gather', '0', :is_local),
    set_config('plan_cache_mode', 'force_generic_plan', :is_local);

-- name: clock
SELECT (date_part('epoch', clock_timestamp()) * 1000000)::bigint,
    (SELECT value FROM jobyard_entries WHERE kind = 'schema' AND name = 'version' AND part = '');

-- name: set_lock_timeout
SELECT set_config('lock_timeout', :milliseconds, true);

-- name: create_locks
-- It waits for no holder of a lock, only for a transaction that is creating the same one.
INSERT INTO jobyard_entries (kind, name, part, value, expires_at)
SELECT 'lock', name, '', '', :expires_at::bigint FROM (SELECT :names AS name) AS wanted
ON CONFLICT (kind, name, part) DO NOTHING;

-- name: wait_for_locks
-- The update locks a row that is there, and writes nothing.
INSERT INTO jobyard_entries (kind, name, part, value, expires_at)
SELECT 'lock', name, '', '', :expires_at::bigint FROM (SELECT :names AS name) AS wanted
ON CONFLICT (kind, name, part) DO UPDATE SET value = '' WHERE FALSE;

-- name: after_lock
SELECT (date_part('epoch', clock_timestamp()) * 1000000)::bigint,
    set_config('lock_timeout', '100ms', true);

-- Each of the next three is a whole transaction.

-- name: add_ready
INSERT INTO jobyard_jobs
    (id, args, args_size, state, task, queue, priority, options, label, description, pool,
        created_at, due_at)
SELECT key, value, length(value) / 4096 * 4096, 'ready',
    :task, :queue, :priority::smallint, :options, :label, :description, :pool::text,
    (SELECT (date_part('epoch', now()) * 1000000)::bigint),
    (SELECT (date_part('epoch', now()) * 1000000)::bigint)
FROM json_each_text(:args_by_id)
WHERE NOT EXISTS (
    SELECT 1 FROM jobyard_entries WHERE kind = 'capacity' AND name = :queue::text AND part = ''
) AND :version::text = (
    SELECT value FROM jobyard_entries WHERE kind = 'schema' AND name = 'version' AND part = ''
);

-- name: add_ready_one
INSERT INTO jobyard_jobs
    (id, args, args_size, state, task, queue, priority, options, label, description, pool,
        created_at, due_at)
SELECT :id::text, :args::text, length(:args) / 4096 * 4096, 'ready',
    :task, :queue, :priority::smallint, :options, :label, :description, :pool::text,
    (date_part('epoch', now()) * 1000000)::bigint, (date_part('epoch', now()) * 1000000)::bigint
WHERE NOT EXISTS (
    SELECT 1 FROM jobyard_entries WHERE kind = 'capacity' AND name = :queue::text AND part = ''
) AND :version::text = (
    SELECT value FROM jobyard_entries WHERE kind = 'schema' AND name = 'version' AND part = ''
);

-- name: add_ready_mixed
INSERT INTO jobyard_jobs
    (id, args, args_size, state, task, queue, priority, options, label, description, pool,
        created_at, due_at)
SELECT job ->> 0, job ->> 1, length(job ->> 1) / 4096 * 4096, 'ready',
    job ->> 2, job ->> 3, (job ->> 4)::smallint, job ->> 5, job ->> 6, job ->> 7, job ->> 8,
    (SELECT (date_part('epoch', now()) * 1000000)::bigint),
    (SELECT (date_part('epoch', now()) * 1000000)::bigint)
FROM jsonb_array_elements(:rows) AS job
WHERE NOT EXISTS (
    SELECT 1 FROM jobyard_entries WHERE kind = 'capacity' AND :queues::jsonb @> to_jsonb(name)
) AND :version::text = (
    SELECT value FROM jobyard_entries WHERE kind = 'schema' AND name = 'version' AND part = ''
);

-- name: claim_ungrouped
-- It stops at the first `no_prefetch` job past the slots. It takes nothing, and leaves the claim to
-- the rules, if any other range could have a turn before it or beside it, if the queue's settings
-- are no longer :settings, or if it meets a task to skip or too many bytes.
WITH clock AS (
    SELECT (date_part('epoch', clock_timestamp()) * 1000000)::bigint AS now
    WHERE :version::text = (
        SELECT value FROM jobyard_entries WHERE kind = 'schema' AND name = 'version' AND part = ''
    ) AND :settings::text IS NOT DISTINCT FROM (
        SELECT value FROM jobyard_entries WHERE kind = 'queue' AND name = :queue AND part = ''
    ) AND (
        (SELECT 1 FROM jobyard_jobs
            WHERE state = 'ready' AND queue = :queue AND is_grouped = TRUE LIMIT 1)
        UNION ALL
        SELECT 1 FROM (SELECT :other_pools AS name) AS other CROSS JOIN LATERAL (
            SELECT FROM jobyard_jobs
            WHERE state = 'ready' AND queue = :queue AND is_grouped = FALSE AND pool = other.name
            LIMIT 1
        ) AS job
        UNION ALL
        SELECT 1 FROM (SELECT :earlier_queues AS name) AS earlier CROSS JOIN LATERAL (
            SELECT FROM jobyard_jobs WHERE state = 'ready' AND queue = earlier.name LIMIT 1
        ) AS job
        LIMIT 1
    ) IS NULL
), picked AS (
    SELECT array_agg(seq) AS seqs, array_agg(no_prefetch OR task IN (:no_prefetch)) AS no_prefetches,
        bool_or(task IN (:skip)) OR SUM(args_size) > :max_bytes::bigint AS is_for_rules
    FROM (
        SELECT seq, no_prefetch, task, args_size FROM jobyard_jobs
        WHERE state = 'ready' AND queue = :queue AND is_grouped = FALSE AND pool = :pool
            AND (expires_at IS NULL OR expires_at > (SELECT now FROM clock))
            AND (SELECT now FROM clock) IS NOT NULL
        ORDER BY priority DESC, seq LIMIT :room::integer FOR UPDATE SKIP LOCKED
    ) AS first
)
UPDATE jobyard_jobs
SET state = 'running', token = :token, started_at = (SELECT now FROM clock),
    lease_until = (SELECT now + :lease FROM clock)
WHERE seq = ANY((
    SELECT seqs[1 : COALESCE(array_position(no_prefetches, TRUE, :slots + 1) - 1, :room)]
    FROM picked WHERE NOT is_for_rules
)::bigint[])
RETURNING seq, id, task, args, options, attempts, priority, group_name, notes, records,
    CASE WHEN COALESCE(parent, schedule) IS NULL AND follow_ups IS NULL AND NOT holds_cause
        THEN 0 ELSE 1 END,
    no_prefetch, args_size, due_at;

-- name: after_claim
-- The next wake, whether any groups are unfilled, and whether any job of the queues is still ready.
-- If none is, that is all that a snapshot would tell, in a fraction of its time.
SELECT (SELECT wake_at FROM jobyard_jobs WHERE wake_at IS NOT NULL ORDER BY wake_at LIMIT 1),
    (SELECT 1 FROM jobyard_entries WHERE kind = 'unfilled' LIMIT 1) IS NOT NULL,
    (SELECT 1 FROM (SELECT :queues AS name) AS wanted CROSS JOIN LATERAL (
        SELECT FROM jobyard_jobs WHERE state = 'ready' AND queue = wanted.name LIMIT 1
    ) AS job LIMIT 1) IS NOT NULL;

-- name: ancestors
WITH RECURSIVE chain (id, seq, parent) AS (
    SELECT id, seq, parent FROM jobyard_jobs WHERE id IN (:ids)
    UNION
    SELECT flow.id, flow.seq, flow.parent FROM chain CROSS JOIN LATERAL (
        SELECT id, seq, parent FROM jobyard_jobs WHERE id = chain.parent LIMIT 1
    ) AS flow
)
SELECT id, seq, parent FROM chain;

-- name: lock_members
SELECT * FROM unnest(:parents::text[], :starts::integer[], :limits::integer[])
    AS wanted (flow, start, most)
CROSS JOIN LATERAL (
    SELECT job.* FROM jobyard_jobs AS job WHERE parent = flow AND position >= start
    ORDER BY position LIMIT most FOR UPDATE
) AS locked;

-- name: complete
-- :results has [token, result] by seq. Given a :shard, it also counts the endings.
WITH clock AS (
    SELECT COALESCE(:now::bigint, (date_part('epoch', now()) * 1000000)::bigint) AS now
), done AS (
    UPDATE jobyard_jobs
    SET state = 'completed', notes = NULL, group_slot = NULL,
        result = :results::jsonb -> seq::text ->> 1,
        finished_at = (SELECT now FROM clock), prune_at = (SELECT now + :retention FROM clock)
    WHERE seq IN (:seqs) AND token = :results::jsonb -> seq::text ->> 0
        AND state || '' = 'running' AND stop_request IS NULL AND NOT has_successor
        AND :version::text = (
            SELECT value FROM jobyard_entries
            WHERE kind = 'schema' AND name = 'version' AND part = ''
        )
    RETURNING seq, queue
), counted AS (
    INSERT INTO jobyard_job_counts AS stored (minute, queue, state, shard, amount)
    SELECT minute, queue, 'completed', :shard::bigint, amount
    FROM (SELECT queue, COUNT(*) AS amount FROM done GROUP BY queue) AS queues,
        (SELECT 0 UNION ALL SELECT now - now % 60000000 FROM clock) AS minutes (minute)
    WHERE :shard IS NOT NULL ORDER BY minute, queue
    ON CONFLICT (minute, queue, state, shard) DO UPDATE SET amount = stored.amount + excluded.amount
)
SELECT array_to_json(ARRAY(SELECT seq FROM done))::text;

-- name: insert_records
INSERT INTO jobyard_records (job, kind, name, number, created_at, value)
SELECT (one ->> 0)::bigint, one ->> 1, one ->> 2, (one ->> 3)::integer, (one ->> 4)::bigint, one ->> 5
FROM jsonb_array_elements(:rows::text::jsonb) AS one;

-- Given a list for any but the first column of an index, PostgreSQL before 17 may read every entry
-- of the kind. So these look up one name at a time, in the order given.

-- name: try_locks
SELECT found.name FROM (SELECT :names AS name) AS wanted CROSS JOIN LATERAL (
    SELECT name FROM jobyard_entries WHERE kind = 'lock' AND name = wanted.name AND part = ''
    FOR UPDATE SKIP LOCKED
) AS found;

-- name: named_entries
SELECT found.* FROM (SELECT :names AS name) AS wanted CROSS JOIN LATERAL (
    SELECT name, value, expires_at FROM jobyard_entries
    WHERE kind = :kind AND name = wanted.name AND part = :part LIMIT 1
) AS found;

-- name: entries_for_update
SELECT found.* FROM (SELECT :names AS name) AS wanted CROSS JOIN LATERAL (
    SELECT name, value, expires_at FROM jobyard_entries
    WHERE kind = :kind AND name = wanted.name AND part = '' FOR UPDATE
) AS found;

-- name: group_entries
SELECT found.* FROM (SELECT :groups AS name) AS wanted CROSS JOIN LATERAL (
    SELECT part, value FROM jobyard_entries
    WHERE kind = :kind AND name = :queue AND part = wanted.name LIMIT 1
) AS found
WHERE (SELECT TRUE FROM jobyard_entries WHERE kind = :kind AND name = :queue LIMIT 1);

-- name: delete_entries
DELETE FROM jobyard_entries WHERE ctid = ANY(ARRAY(
    SELECT found.ctid FROM (SELECT :names AS name) AS wanted CROSS JOIN LATERAL (
        SELECT ctid FROM jobyard_entries WHERE kind = :kind AND name = wanted.name OFFSET 0
    ) AS found
));

-- name: delete_parts
DELETE FROM jobyard_entries WHERE ctid = ANY(ARRAY(
    SELECT found.ctid FROM (SELECT :parts AS name) AS wanted CROSS JOIN LATERAL (
        SELECT ctid FROM jobyard_entries
        WHERE kind = :kind AND name = :name AND part = wanted.name LIMIT 1
    ) AS found
));

-- name: put_entries
INSERT INTO jobyard_entries (kind, name, part, value, expires_at, due_at)
SELECT one ->> 0, one ->> 1, one ->> 2, one ->> 3, (one ->> 4)::bigint, (one ->> 5)::bigint
FROM jsonb_array_elements(:rows::text::jsonb) AS one
ON CONFLICT (kind, name, part)
DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at, due_at = excluded.due_at;

-- name: group_heads
SELECT wanted.name, head.seq, head.state, head.due_at, head.group_limit,
    (SELECT COUNT(*) FROM jobyard_jobs
        WHERE queue = :queue AND group_name = wanted.name AND group_slot = 'held'),
    CASE WHEN head.group_limit = 1 THEN 0 ELSE (
        SELECT COUNT(CASE WHEN state = 'ready' OR is_throttled THEN 1 END) FROM jobyard_jobs
        WHERE queue = :queue AND group_name = wanted.name AND group_slot = 'held'
    ) END,
    head.unique_key IS NOT NULL
FROM (SELECT :groups AS name) AS wanted CROSS JOIN LATERAL (
    SELECT seq, state, due_at, group_limit, unique_key FROM jobyard_jobs
    WHERE queue = :queue AND group_name = wanted.name AND group_slot = 'waiting'
    ORDER BY due_at, seq LIMIT 1
) AS head;

-- name: find_by_task
-- by_task leaves out running jobs, so that a claim need not write it.
(SELECT seq, args_size + COALESCE(LENGTH(result), LENGTH(errors), 0), state, queue FROM jobyard_jobs
    WHERE task IN (:names) AND task <> '' AND state || '' <> 'running'
        AND seq > :above AND seq < :below AND created_at >= :since AND created_at < :until
    ORDER BY task DESC, seq DESC LIMIT :limit)
UNION ALL
SELECT seq, args_size + COALESCE(LENGTH(result), LENGTH(errors), 0), state, queue FROM jobyard_jobs
WHERE state = 'running' AND task IN (:names)
    AND seq + 0 > :above AND seq + 0 < :below AND created_at >= :since AND created_at < :until
ORDER BY 1 DESC LIMIT :limit;

-- In a caller's transaction. A copy of a database has the same names and numbers, but its server
-- started at another time.

-- name: identity
SELECT concat_ws(' ', current_database(), oid, date_part('epoch', pg_postmaster_start_time())::numeric),
    relnamespace::regnamespace || '.'
FROM pg_class WHERE oid = 'jobyard_jobs'::regclass;

-- name: callers_identity
SELECT concat_ws(' ', current_database(), to_regclass(:schema::text || 'jobyard_jobs')::oid,
        date_part('epoch', pg_postmaster_start_time())::numeric),
    (date_part('epoch', clock_timestamp()) * 1000000)::bigint,
    current_setting('transaction_isolation');

-- name: make_durable
SELECT CASE WHEN current_setting('synchronous_commit') IN ('off', 'local')
        THEN set_config('synchronous_commit', 'on', true) END;

-- Migrations

-- name: server
SELECT current_setting('server_version_num')::integer, current_setting('server_encoding'),
    trim(split_part(current_setting('search_path'), ',', 1));

-- name: is_current_schema
SELECT to_regnamespace(:schema) = to_regnamespace(quote_ident(current_schema()));

-- name: visible_table
-- The table that the search path leads to: its schema, whether that is the first, and whether this
-- user may read it. The cache behind to_regclass may not know of a table that is just created.
SELECT nspname, nspname = current_schema(), has_table_privilege(pg_class.oid, 'SELECT')
FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE relname = :name AND nspname = ANY(current_schemas(false))
ORDER BY array_position(current_schemas(false), nspname) LIMIT 1;

-- name: try_migration_lock
-- The wait for a table must outlast the second after which the server cancels an autovacuum.
SELECT pg_try_advisory_xact_lock(:key::bigint), set_config('lock_timeout', '2s', true),
    set_config('statement_timeout', '0', true),
    set_config('idle_in_transaction_session_timeout', :frozen_after, true),
    CASE WHEN current_setting('synchronous_commit') IN ('off', 'local')
        THEN set_config('synchronous_commit', 'on', true) END;
