-- The statements that all SQL dialects share. A dialect's own queries.sql adds to these, and
-- replaces those that it must. Each can be pasted into a client, given values for its :parameters.
--
-- As they are loaded, `jobyard_` becomes the namespace, and `SELECT *` the columns that the caller
-- reads. A parameter in `IN (:list)` or in `SELECT :list AS name` takes a list. Only MySQL reads
-- a /*! comment */. It needs those hints, since a locking statement waits for each row it scans.
--
-- Tables:
--   jobs         one row a job; the columns are model.fields.StoredJob
--   records      (job, kind, name, number) -> created_at, value; see model/job_records.py
--   job_counts   (minute, queue, state, shard) -> amount. A count is the sum over its shards.
--                Minute 0 counts the jobs as they are, and any other that minute's endings
--   entries      (kind, name, part) -> value, expires_at, due_at; see stores/entries.py. On a
--                server, the kind `lock` has a row for each scope in use, and `unfilled` lists groups
--
-- Indexes on jobs. A job with no options is only in the first three, and in by_prune once finished:
--   by_id              (id), unique
--   by_state           (state, queue, is_grouped, pool, priority DESC, seq)
--   by_task            (task, seq)
--   by_prune           (prune_at)
--   by_wake            (wake_at, seq)
--   by_expiry          (expires_at) of unfinished jobs
--   by_grouped_ready   (queue, pool, priority DESC, due_at, seq) of ready grouped jobs
--   by_group           (queue, group_name, group_slot, due_at, seq): each group's holders and line
--   by_wide_group      (queue) of jobs in the line of a group whose limit is above 1
--   by_parent          (parent, position)
--   by_unique_key      (unique_key, awaits_turn) of unfinished jobs, unique
--   by_label           (label, seq)
--   by_group_name      (group_name, seq)
--   by_schedule        (schedule, seq)
--
-- by_task and by_group_name have a condition `<> ''`, so that only a listing can be drawn to them.
--
-- The INSERT of whole rows and the UPDATE of any columns are made from the declared fields, in each
-- dialect's transaction.py.

-- Adding

-- name: find_conflicts
SELECT 'id', id, stop_request FROM jobyard_jobs /*! FORCE INDEX (by_id) */ WHERE id IN (:ids)
UNION ALL
SELECT COALESCE(stop_request, 'key'), unique_key, id FROM jobyard_jobs
WHERE unique_key IN (:keys) AND finished_at IS NULL
UNION ALL
SELECT kind, name, value FROM jobyard_entries
WHERE kind = 'capacity' AND name IN (:queues) AND part = ''
UNION ALL
SELECT kind, name, value FROM jobyard_entries WHERE kind = 'schema' AND name = 'version';

-- Claiming

-- name: next_wake
SELECT wake_at FROM jobyard_jobs /*! FORCE INDEX (by_wake) */
WHERE wake_at IS NOT NULL ORDER BY wake_at LIMIT 1;

-- The next two avoid EXISTS, for which PostgreSQL may read every ready job into a hash table.

-- name: queue_uses
-- The first row has no queue. It has the next wake, and whether any groups are unfilled.
SELECT NULL, NULL, NULL,
    (SELECT wake_at FROM jobyard_jobs /*! FORCE INDEX (by_wake) */
        WHERE wake_at IS NOT NULL ORDER BY wake_at LIMIT 1),
    (SELECT 1 FROM jobyard_entries WHERE kind = 'unfilled' LIMIT 1) IS NOT NULL, NULL
UNION ALL
SELECT wanted.name, settings.value,
    (SELECT value FROM jobyard_entries WHERE kind = 'rate' AND name = wanted.name AND part = ''),
    CASE WHEN settings.value IS NULL THEN 0 ELSE (
        SELECT COUNT(*) FROM jobyard_jobs /*! FORCE INDEX (by_state) */
        WHERE state = 'running' AND queue = wanted.name
    ) END,
    (SELECT 1 FROM jobyard_jobs
        WHERE queue = wanted.name AND group_limit > 1 AND group_slot = 'waiting' LIMIT 1) IS NOT NULL,
    (SELECT 1 FROM jobyard_entries WHERE kind = 'group' AND name = wanted.name LIMIT 1) IS NOT NULL
        OR (SELECT 1 FROM jobyard_entries WHERE kind = 'group_hold' AND name = wanted.name LIMIT 1)
        IS NOT NULL
FROM (SELECT :queues AS name) AS wanted LEFT JOIN jobyard_entries AS settings
    ON settings.kind = 'queue' AND settings.name = wanted.name AND settings.part = ''
WHERE (SELECT 1 FROM jobyard_jobs /*! FORCE INDEX (by_state) */
    WHERE state = 'ready' AND queue = wanted.name LIMIT 1) IS NOT NULL;

-- name: ready_ranges
SELECT wanted.name, ranges.is_grouped, ranges.pool, (
    SELECT COUNT(*) FROM (
        SELECT 1 FROM jobyard_jobs
        WHERE state = 'ready' AND queue = wanted.name
            AND is_grouped = ranges.is_grouped AND pool = ranges.pool
        LIMIT :most
    ) AS first_jobs
)
FROM (SELECT :queues AS name) AS wanted CROSS JOIN (
    SELECT FALSE AS is_grouped, 'unknown' AS pool
    UNION ALL SELECT FALSE, 'serial' UNION ALL SELECT FALSE, 'shared'
    UNION ALL SELECT TRUE, 'unknown' UNION ALL SELECT TRUE, 'serial' UNION ALL SELECT TRUE, 'shared'
) AS ranges
WHERE (SELECT 1 FROM jobyard_jobs WHERE state = 'ready' AND queue = wanted.name LIMIT 1) IS NOT NULL;

-- name: lock_ready
SELECT * FROM jobyard_jobs
WHERE state = 'ready' AND queue = :queue AND is_grouped = FALSE AND pool = :pool
    AND (expires_at IS NULL OR expires_at > :now)
ORDER BY priority DESC, seq LIMIT :limit FOR UPDATE SKIP LOCKED;

-- name: lock_ready_in_window
SELECT * FROM jobyard_jobs
WHERE state = 'ready' AND queue = :queue AND is_grouped = FALSE AND pool = :pool
    AND priority = :priority AND seq > :after AND seq <= :until AND task IN (:tasks)
    AND (expires_at IS NULL OR expires_at > :now)
ORDER BY seq LIMIT :limit FOR UPDATE SKIP LOCKED;

-- name: lock_ready_grouped
SELECT *, group_limit FROM jobyard_jobs
WHERE state = 'ready' AND queue = :queue AND is_grouped = TRUE AND pool = :pool
    AND (expires_at IS NULL OR expires_at > :now)
ORDER BY priority DESC, due_at, seq LIMIT :limit FOR UPDATE SKIP LOCKED;

-- name: args
SELECT seq, args FROM jobyard_jobs /*! FORCE INDEX (PRIMARY) */ WHERE seq IN (:seqs);

-- name: start
UPDATE jobyard_jobs /*! FORCE INDEX (PRIMARY) */
SET state = 'running', token = :token, started_at = :now, lease_until = :lease_until
WHERE seq IN (:seqs);

-- Groups

-- name: group_heads
SELECT /*! STRAIGHT_JOIN */ wanted.name, head.seq, head.state, head.due_at, head.group_limit,
    (SELECT COUNT(*) FROM jobyard_jobs /*! FORCE INDEX (by_group) */
        WHERE queue = :queue AND group_name = wanted.name AND group_slot = 'held'),
    CASE WHEN head.group_limit = 1 THEN 0 ELSE (
        SELECT COUNT(CASE WHEN state = 'ready' OR is_throttled THEN 1 END)
        FROM jobyard_jobs /*! FORCE INDEX (by_group) */
        WHERE queue = :queue AND group_name = wanted.name AND group_slot = 'held'
    ) END,
    head.unique_key IS NOT NULL
FROM (SELECT :groups AS name) AS wanted CROSS JOIN jobyard_jobs AS head
WHERE head.seq = (
    SELECT seq FROM jobyard_jobs /*! FORCE INDEX (by_group) */
    WHERE queue = :queue AND group_name = wanted.name AND group_slot = 'waiting'
    ORDER BY due_at, seq LIMIT 1
);

-- name: line
SELECT *, group_limit, state, expires_at, pool, unique_key IS NOT NULL
FROM jobyard_jobs /*! FORCE INDEX (by_group) */
WHERE queue = :queue AND group_name = :group AND group_slot = 'waiting'
ORDER BY due_at, seq LIMIT :limit;

-- name: group_entries
-- Most queues have no entry of most kinds, which one look can tell.
SELECT part, value FROM jobyard_entries /*! FORCE INDEX (PRIMARY) */
WHERE kind = :kind AND name = :queue AND part IN (:groups)
    AND EXISTS (SELECT 1 FROM jobyard_entries WHERE kind = :kind AND name = :queue);

-- name: lock_throttled
SELECT * FROM jobyard_jobs
WHERE queue = :queue AND group_name >= :first AND group_slot = 'held' AND is_throttled
ORDER BY group_name LIMIT :limit FOR UPDATE;

-- name: lock_throttled_of_group
SELECT * FROM jobyard_jobs
WHERE queue = :queue AND group_name = :first AND group_slot = 'held' AND is_throttled
LIMIT :limit FOR UPDATE;

-- name: give_slots
-- The jobs were read without a lock. If one has changed since, the NULL fails the statement, and
-- the transaction runs again.
UPDATE jobyard_jobs /*! FORCE INDEX (PRIMARY) */
SET state = CASE WHEN state = :state AND group_slot = 'waiting' THEN 'ready' END,
    group_slot = 'held', due_at = :now, wake_at = NULL
WHERE seq IN (:seqs);

-- name: expect_jobs
-- It fails in the same way if one of them has been deleted.
INSERT INTO jobyard_job_counts (minute, queue, state, shard, amount)
SELECT 0, '', NULL, 0, 0 FROM (
    SELECT COUNT(task) AS total FROM jobyard_jobs /*! FORCE INDEX (PRIMARY) */ WHERE seq IN (:seqs)
) AS jobs WHERE total <> :count;

-- Scopes, on a server. Each dialect has its own `create_locks` and `wait_for_locks`.

-- name: try_locks
SELECT name FROM jobyard_entries
WHERE kind = 'lock' AND name IN (:names) AND part = '' FOR UPDATE SKIP LOCKED;

-- name: lock_unfilled
SELECT name, value FROM jobyard_entries WHERE kind = 'unfilled' LIMIT :limit FOR UPDATE SKIP LOCKED;

-- Loading jobs for the rules

-- name: ancestors
WITH RECURSIVE chain (id, seq, parent) AS (
    SELECT id, seq, parent FROM jobyard_jobs /*! FORCE INDEX (by_id) */ WHERE id IN (:ids)
    UNION
    SELECT flow.id, flow.seq, flow.parent
    FROM chain CROSS JOIN jobyard_jobs AS flow /*! FORCE INDEX (by_id) */ WHERE flow.id = chain.parent
)
SELECT id, seq, parent FROM chain;

-- name: lock_by_seq
SELECT * FROM jobyard_jobs /*! FORCE INDEX (PRIMARY) */ WHERE seq IN (:seqs)
ORDER BY seq FOR UPDATE;

-- name: lock_free_by_seq
SELECT * FROM jobyard_jobs /*! FORCE INDEX (PRIMARY) */ WHERE seq IN (:seqs)
ORDER BY seq FOR UPDATE SKIP LOCKED;

-- name: peek
SELECT * FROM jobyard_jobs /*! FORCE INDEX (PRIMARY) */ WHERE seq IN (:seqs);

-- name: lock_unstarted
SELECT * FROM jobyard_jobs /*! FORCE INDEX (PRIMARY) */
WHERE seq IN (:seqs) AND token IS NULL AND finished_at IS NULL ORDER BY seq FOR UPDATE;

-- name: lock_by_id
SELECT * FROM jobyard_jobs /*! FORCE INDEX (by_id) */ WHERE id IN (:ids) FOR UPDATE;

-- name: lock_members
SELECT * FROM jobyard_jobs WHERE parent = :parent AND position >= :start
ORDER BY position LIMIT :limit FOR UPDATE;

-- name: lock_running
SELECT * FROM jobyard_jobs WHERE state = 'running' AND token = :token FOR UPDATE;

-- The sweep

-- name: pending_maintenance
SELECT
    (SELECT wake_at FROM jobyard_jobs WHERE wake_at IS NOT NULL ORDER BY wake_at LIMIT 1),
    EXISTS (SELECT 1 FROM jobyard_jobs
        WHERE expires_at <= :now AND finished_at IS NULL AND state <> 'running'),
    EXISTS (SELECT 1 FROM jobyard_jobs WHERE state = 'running' AND lease_until < :now),
    EXISTS (SELECT 1 FROM jobyard_jobs WHERE prune_at <= :now),
    EXISTS (SELECT 1 FROM jobyard_entries WHERE expires_at <= :now)
        OR EXISTS (SELECT 1 FROM jobyard_job_counts WHERE minute > 0 AND minute < :oldest_minute)
        OR EXISTS (SELECT 1 FROM jobyard_job_counts WHERE minute = 0 AND shard >= :shards);

-- name: lock_due
SELECT * FROM jobyard_jobs /*! FORCE INDEX (by_wake) */ WHERE wake_at <= :at
ORDER BY wake_at, seq LIMIT :limit FOR UPDATE SKIP LOCKED;

-- name: lock_expired
SELECT * FROM jobyard_jobs WHERE expires_at <= :at AND finished_at IS NULL AND state <> 'running'
ORDER BY expires_at LIMIT :limit FOR UPDATE SKIP LOCKED;

-- name: lock_lapsed
SELECT * FROM jobyard_jobs /*! FORCE INDEX (by_state) */
WHERE state = 'running' AND lease_until < :at LIMIT :limit FOR UPDATE SKIP LOCKED;

-- name: lock_prunable
SELECT seq, queue, state, CASE WHEN size > 0 THEN id END, size, records
FROM jobyard_jobs /*! FORCE INDEX (by_prune) */
WHERE prune_at <= :now ORDER BY prune_at LIMIT :limit FOR UPDATE SKIP LOCKED;

-- name: delete_jobs
DELETE FROM jobyard_jobs WHERE seq IN (:seqs);

-- Records. Each dialect has its own `insert_records`.

-- name: records
SELECT job, kind, name, number, created_at, value FROM jobyard_records /*! FORCE INDEX (PRIMARY) */
WHERE job IN (:seqs) AND kind IN (:kinds);

-- name: first_record
SELECT job, kind, name, number, created_at, value FROM jobyard_records /*! FORCE INDEX (PRIMARY) */
WHERE job = :job AND kind = :kind AND name = :name AND number >= :number ORDER BY number LIMIT 1;

-- name: delete_records
DELETE FROM jobyard_records WHERE job = :job AND kind = :kind AND number BETWEEN :first AND :last;

-- name: delete_all_records
DELETE FROM jobyard_records WHERE job IN (:seqs);

-- Counts

-- name: counts
SELECT queue, state, SUM(amount) FROM jobyard_job_counts WHERE minute = 0 GROUP BY queue, state
UNION ALL
SELECT queue, state, COUNT(*) FROM jobyard_jobs /*! FORCE INDEX (by_state) */
WHERE state IN ('ready', 'running') GROUP BY state, queue;

-- name: counts_of_queue
SELECT queue, state, SUM(amount) FROM jobyard_job_counts
WHERE minute = 0 AND queue = :queue GROUP BY queue, state
UNION ALL
SELECT queue, state, COUNT(*) FROM jobyard_jobs /*! FORCE INDEX (by_state) */
WHERE state IN ('ready', 'running') AND queue = :queue GROUP BY state, queue;

-- name: stored_counts
SELECT queue, state, SUM(amount) FROM jobyard_job_counts
WHERE minute = 0 AND queue IN (:queues) GROUP BY queue, state;

-- name: add_count
INSERT INTO jobyard_job_counts AS stored (minute, queue, state, shard, amount)
VALUES (:minute, :queue, :state, :shard, :amount)
ON CONFLICT (minute, queue, state, shard) DO UPDATE SET amount = stored.amount + excluded.amount;

-- name: history
SELECT minute, queue, state, SUM(amount) FROM jobyard_job_counts
WHERE minute >= :since AND minute > 0 GROUP BY minute, queue, state;

-- name: delete_history
DELETE FROM jobyard_job_counts WHERE minute > 0 AND minute < :oldest_minute;

-- name: callers_counts
SELECT queue, state, shard, amount FROM jobyard_job_counts
WHERE minute = 0 AND shard >= :shards LIMIT :limit;

-- name: delete_callers_counts
DELETE FROM jobyard_job_counts
WHERE minute = 0 AND queue = :queue AND state = :state AND shard IN (:shards);

-- Entries

-- name: entries
SELECT name, value, expires_at FROM jobyard_entries WHERE kind = :kind AND part = :part;

-- name: entries_after
SELECT name, part, value, expires_at FROM jobyard_entries
WHERE kind = :kind AND name >= :name AND (name > :name OR part > :part)
ORDER BY name, part LIMIT :limit;

-- name: entry_names
SELECT name FROM jobyard_entries WHERE kind = :kind AND name >= :first ORDER BY name LIMIT :limit;

-- name: named_entries
SELECT name, value, expires_at FROM jobyard_entries
WHERE kind = :kind AND name IN (:names) AND part = :part;

-- name: entries_for_update
SELECT name, value, expires_at FROM jobyard_entries
WHERE kind = :kind AND name IN (:names) AND part = '' ORDER BY name FOR UPDATE;

-- name: due_entries
SELECT value FROM jobyard_entries /*! FORCE INDEX (due) */ WHERE due_at <= :now
ORDER BY due_at LIMIT :limit;

-- name: first_due_entry
SELECT due_at FROM jobyard_entries /*! FORCE INDEX (due) */ WHERE due_at IS NOT NULL
ORDER BY due_at LIMIT 1;

-- Each dialect has its own `put_entries`.

-- name: delete_parts
DELETE FROM jobyard_entries WHERE kind = :kind AND name = :name AND part IN (:parts);

-- name: delete_entries
DELETE FROM jobyard_entries WHERE kind = :kind AND name IN (:names);

-- name: lock_expired_entries
SELECT kind, name, part FROM jobyard_entries
WHERE expires_at <= :now LIMIT :limit FOR UPDATE SKIP LOCKED;

-- Migrations. These must work on the schema of every version.

-- name: version
SELECT value FROM jobyard_entries WHERE kind = 'schema' AND name = 'version';

-- name: replace_version
UPDATE jobyard_entries SET value = :new WHERE kind = 'schema' AND name = 'version' AND value = :old;

-- name: count_jobs
SELECT COUNT(*) FROM jobyard_jobs;

-- name: count_old_jobs
SELECT COUNT(*) FROM jobyard_jobs_before;

-- name: last_seq
SELECT COALESCE(MAX(seq), 0) FROM jobyard_jobs;

-- Queries

-- name: get
SELECT * FROM jobyard_jobs /*! FORCE INDEX (by_id) */ WHERE id IN (:ids);

-- name: states
SELECT id, state FROM jobyard_jobs /*! FORCE INDEX (by_id) */ WHERE id IN (:ids);

-- name: get_by_seq
SELECT * FROM jobyard_jobs /*! FORCE INDEX (PRIMARY) */ WHERE seq IN (:seqs);

-- name: members
SELECT * FROM jobyard_jobs /*! FORCE INDEX (by_parent) */
WHERE parent = :parent AND position >= :start ORDER BY position LIMIT :limit;

-- name: briefs
SELECT seq, id, created_at, label, CASE WHEN args_size > 0 THEN '' ELSE args END, args_size
FROM jobyard_jobs /*! FORCE INDEX (PRIMARY) */ WHERE seq > :above AND seq < :below
ORDER BY seq DESC LIMIT :limit;

-- Each `find_` gives the newest matches with their sizes; for the oldest, each DESC becomes ASC. A
-- filter that may be NULL draws no planner to an index. Ordering by the first column of the intended
-- index, with a list of one for its value, keeps PostgreSQL from scanning the primary key instead.

-- name: find_anywhere
SELECT seq, args_size + COALESCE(LENGTH(result), LENGTH(errors), 0) FROM jobyard_jobs /*! FORCE INDEX (PRIMARY) */
WHERE seq > :above AND seq < :below AND created_at >= :since AND created_at < :until
ORDER BY seq DESC LIMIT :limit;

-- name: find_by_task
SELECT seq, args_size + COALESCE(LENGTH(result), LENGTH(errors), 0), state, queue
FROM jobyard_jobs /*! FORCE INDEX (by_task) */
WHERE task IN (:names) AND task <> ''
    AND seq > :above AND seq < :below AND created_at >= :since AND created_at < :until
ORDER BY task DESC, seq DESC LIMIT :limit;

-- name: find_by_group
SELECT seq, args_size + COALESCE(LENGTH(result), LENGTH(errors), 0), state, queue
FROM jobyard_jobs /*! FORCE INDEX (by_group_name) */
WHERE group_name IN (:names) AND group_name <> '' AND (task = :task OR :task IS NULL)
    AND seq > :above AND seq < :below AND created_at >= :since AND created_at < :until
ORDER BY group_name DESC, seq DESC LIMIT :limit;

-- name: find_by_schedule
SELECT seq, args_size + COALESCE(LENGTH(result), LENGTH(errors), 0), state, queue
FROM jobyard_jobs /*! FORCE INDEX (by_schedule) */
WHERE schedule IN (:names)
    AND (task = :task OR :task IS NULL) AND (group_name = :group OR :group IS NULL)
    AND seq > :above AND seq < :below AND created_at >= :since AND created_at < :until
ORDER BY schedule DESC, seq DESC LIMIT :limit;

-- name: find_by_state
SELECT seq, args_size + COALESCE(LENGTH(result), LENGTH(errors), 0) FROM jobyard_jobs /*! FORCE INDEX (by_state) */
WHERE state IN (:states) AND queue = :queue AND is_grouped = :is_grouped AND pool = :pool
    AND priority = :priority
    AND seq > :above AND seq < :below AND created_at >= :since AND created_at < :until
    AND (task = :task OR :task IS NULL) AND (group_name = :group OR :group IS NULL)
    AND (schedule = :schedule OR :schedule IS NULL)
ORDER BY state DESC, seq DESC LIMIT :limit;

-- name: find_by_label
SELECT seq, args_size + COALESCE(LENGTH(result), LENGTH(errors), 0) FROM jobyard_jobs /*! FORCE INDEX (by_label) */
WHERE label IN (:labels) AND (parent = :parent OR :parent IS NULL)
    AND COALESCE(state, '') IN (:states) AND (queue = :queue OR :queue IS NULL)
    AND seq > :above AND seq < :below AND created_at >= :since AND created_at < :until
    AND (task = :task OR :task IS NULL) AND (group_name = :group OR :group IS NULL)
    AND (schedule = :schedule OR :schedule IS NULL)
ORDER BY label DESC, seq DESC LIMIT :limit;

-- name: find_by_parent
SELECT seq, args_size + COALESCE(LENGTH(result), LENGTH(errors), 0) FROM jobyard_jobs /*! FORCE INDEX (by_parent) */
WHERE parent = :parent AND COALESCE(state, '') IN (:states) AND (queue = :queue OR :queue IS NULL)
    AND seq > :above AND seq < :below AND created_at >= :since AND created_at < :until
    AND (task = :task OR :task IS NULL) AND (group_name = :group OR :group IS NULL)
    AND (schedule = :schedule OR :schedule IS NULL)
ORDER BY position DESC LIMIT :limit;

-- The next two hop through by_state, without reading the jobs between.

-- name: ready_queues
WITH RECURSIVE queues (name) AS (
    SELECT (SELECT queue FROM jobyard_jobs WHERE state = 'ready' ORDER BY queue LIMIT 1)
    UNION ALL
    SELECT (SELECT queue FROM jobyard_jobs WHERE state = 'ready' AND queue > name
        ORDER BY queue LIMIT 1)
    FROM queues WHERE name IS NOT NULL
)
SELECT name FROM queues WHERE name IS NOT NULL;

-- name: priorities
-- Each priority that has jobs in this state, in each range of one queue or, given NULL, of all.
-- The last column is the `due_at` of the job that a claim would take first.
WITH RECURSIVE firsts (queue, is_grouped, pool, priority, due_at) AS (
    SELECT queue, is_grouped, pool, priority, due_at FROM jobyard_jobs WHERE seq = (
        SELECT seq FROM jobyard_jobs WHERE state = :state AND queue >= COALESCE(:queue, '')
        ORDER BY queue, is_grouped, pool, priority DESC, seq LIMIT 1
    ) AND queue = COALESCE(:queue, queue)
    UNION ALL
    SELECT job.queue, job.is_grouped, job.pool, job.priority, job.due_at
    FROM firsts CROSS JOIN jobyard_jobs AS job WHERE job.seq = COALESCE(
        (SELECT seq FROM jobyard_jobs WHERE state = :state AND queue = firsts.queue
            AND is_grouped = firsts.is_grouped AND pool = firsts.pool AND priority < firsts.priority
            ORDER BY priority DESC, seq LIMIT 1),
        (SELECT seq FROM jobyard_jobs WHERE state = :state AND queue = firsts.queue
            AND is_grouped = firsts.is_grouped AND pool > firsts.pool
            ORDER BY pool, priority DESC, seq LIMIT 1),
        (SELECT seq FROM jobyard_jobs WHERE state = :state AND queue = firsts.queue
            AND is_grouped > firsts.is_grouped ORDER BY is_grouped, pool, priority DESC, seq LIMIT 1),
        (SELECT seq FROM jobyard_jobs WHERE state = :state AND queue > firsts.queue
            AND :queue IS NULL ORDER BY queue, is_grouped, pool, priority DESC, seq LIMIT 1)
    )
)
SELECT queue, is_grouped, pool, priority, CASE WHEN is_grouped AND :state = 'ready' THEN (
    SELECT due_at FROM jobyard_jobs WHERE state = 'ready' AND is_grouped = TRUE
        AND queue = firsts.queue AND pool = firsts.pool AND priority = firsts.priority
    ORDER BY due_at, seq LIMIT 1
) ELSE due_at END
FROM firsts;

-- name: next_due
SELECT wake_at FROM jobyard_jobs /*! FORCE INDEX (by_wake) */
WHERE wake_at IS NOT NULL AND queue IN (:queues) ORDER BY wake_at LIMIT 1;

-- name: groups
-- The limit is that of the group's next job, or else of one that holds a slot.
SELECT name, holders, (
        SELECT group_limit FROM jobyard_jobs /*! FORCE INDEX (by_group) */
        WHERE queue = :queue AND group_name = name AND group_slot = last_slot
        ORDER BY due_at, seq LIMIT 1
    ), members - holders
FROM (
    SELECT group_name AS name, COUNT(*) AS members, MAX(group_slot) AS last_slot,
        COUNT(CASE WHEN group_slot = 'held' THEN 1 END) AS holders
    FROM jobyard_jobs /*! FORCE INDEX (by_group) */
    WHERE queue = :queue AND group_name >= :first AND group_slot IS NOT NULL
    GROUP BY group_name ORDER BY group_name LIMIT :limit
) AS page ORDER BY name;

-- name: queues_with_wide_groups
SELECT wanted.name FROM (SELECT :queues AS name) AS wanted WHERE (
    SELECT 1 FROM jobyard_jobs
    WHERE queue = wanted.name AND group_limit > 1 AND group_slot = 'waiting' LIMIT 1
) IS NOT NULL;

-- name: holders
SELECT * FROM jobyard_jobs /*! FORCE INDEX (by_group) */
WHERE queue = :queue AND group_name = :group AND group_slot = 'held'
ORDER BY due_at, seq LIMIT :limit;
