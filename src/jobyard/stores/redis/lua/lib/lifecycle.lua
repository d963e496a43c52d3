-- needs: adding records
-- How one job moves between states, as in rules/lifecycle.py. A move only notes its consequences,
-- which `conclude` in flows.lua works through.

local ended_members, follow_ups, endings, keys_to_pass = {}, {}, {}, {}
local noises = 0

local function after_start(row)
  work.change(row)
  if row.kind then
    advance_later(row)
  elseif row.group_slot == SLOT_WAITING then
    note_group(row)
  end
end

local function start(row)
  start_state(row)
  after_start(row)
end

-- Have a job run again, now that its wait is over.
local function resume(row)
  row.notes = row.notes and cjson.decode(row.notes).alone and ALONE or nil
  row.due_at, row.wake_at = now, nil
  if row.group and not row.group_slot then return start(row) end -- It was cancelled in a call.
  row.state = READY
  work.change(row)
end

-- Move a job on whose `wake_at` has come.
local function wake(row)
  if row.is_throttled then return release(row) end
  local summary = row.records and summary_of(row)
  if summary and summary.is_suspended then
    end_operation(row, summary, '')
    save_summary(row, summary)
    return resume(row)
  end
  if row.state == SCHEDULED and row.due_at <= now then
    local waits = row.kind or row.group_slot == SLOT_WAITING
    row.state = waits and BLOCKED or READY
  end
  -- A job that was copied from an SQL store may be woken early, or as a successor.
  row.wake_at = row.state == SCHEDULED and row.due_at or nil
  if row.awaits_turn and not row.parent then
    if call('HEXISTS', 'unique', row.unique) == 0 then append(keys_to_pass, row.unique) end
    return work.change(row)
  end
  after_start(row)
end

-- Hex digits that differ at each call. Some servers give every script the same `math.random`.
local function noise(row)
  noises = noises + 1
  return redis.sha1hex(PREFIX .. digits(now) .. row.id .. noises)
end

-- A UUIDv7.
local function new_id(cause)
  local time, random = string.format('%012x', math.floor(now / 1000)), noise(cause)
  return string.format('%s-%s-7%s-8%s-%s', string.sub(time, 1, 8), string.sub(time, 9),
    string.sub(random, 1, 3), string.sub(random, 4, 6), string.sub(random, 7, 18))
end

-- Follow-ups get fresh ids, since a job that is retried by hand ends more than once.
local function follow_up(cause, jobs)
  local renamed = {}
  for _, job in ipairs(jobs or {}) do
    renamed[job.id] = new_id(cause)
    append(follow_ups, {
      id = renamed[job.id], parent = renamed[job.parent], position = job.position,
      args = job.args, profile = template_of(job), cause = cause.id,
    })
    cause.is_cause = true
  end
end

local on_failure_by_task

local function declared_on_failure(row)
  if row.kind and row.kind ~= PARENT then return nil end
  on_failure_by_task = on_failure_by_task
    or cjson.decode(entry(ENTRY_DECLARED, DECLARED_ON_FAILURE) or '{}')
  return on_failure_by_task[row.task]
end

local function retention_of(row)
  if row.stop_request == STOP_REMOVE then return 0 end
  if row.is_cause or row.holds_cause then return math.max(keep_completed(), keep_failed()) end
  return row.state == COMPLETED and keep_completed() or keep_failed()
end

-- Keep how a schedule's last job ended, for as long as the schedule is kept.
local function note_outcome(row)
  local stored = entry(ENTRY_SCHEDULE, row.schedule)
  if not stored or cjson.decode(stored).last_job ~= row.id then return end
  call('HSET', 'entries:' .. ENTRY_SCHEDULE_OUTCOME, row.schedule, cjson.encode({ row.id, row.state }))
end

-- Every ending comes through here. It takes a batch if that has no dependents.
local function finish(row, state, on_failure)
  if row.group_slot then
    note_group(row)
    row.group_slot = nil
  end
  if row.records and state == CANCELLED and row.state ~= RUNNING then
    local summary = summary_of(row)
    end_suspension(summary)
    save_summary(row, summary)
    row.notes = nil
  end
  row.state, row.finished_at, row.wake_at, row.lease_until = state, now, nil, nil
  row.is_throttled = nil
  if row.schedule then note_outcome(row) end
  if row.has_follow_ups or state == FAILED then
    local own = row.has_follow_ups and cjson.decode(call('HGET', 'follow_ups', row.seq)) or {}
    if state == FAILED then
      follow_up(row, own.on_failure or on_failure or declared_on_failure(row))
    end
    follow_up(row, own.on_finish)
  end
  if row.parent then
    append(ended_members, row)
  else
    row.prune_at = now + retention_of(row)
  end
  work.change(row)
  local name = row.queue .. ' ' .. state
  endings[name] = (endings[name] or 0) + (row.seqs and #row.seqs or 1)
  if row.unique then
    call('HDEL', key_holders(row), row.unique)
    if not row.awaits_turn then append(keys_to_pass, row.unique) end
  end
end

-- Start the successors of the jobs that have ended.
local function pass_keys()
  local ids = fetch('successors', keys_to_pass)
  keys_to_pass = {}
  for _, id in ipairs(ids) do
    local row = id and work.by_id(id)
    if row and not row.stop_request then
      call('HDEL', 'successors', row.unique)
      start(row)
      hold_unique_key(row)
    end
  end
end

local function write_history()
  if not next(endings) then return end
  local minute = now - math.fmod(now, MINUTE)
  local history = 'history:' .. digits(minute)
  for name, count in pairs(endings) do call('HINCRBY', history, name, count) end
  call('ZADD', 'stale', digits(minute + HISTORY), history)
end

local function append_error(row, text)
  local lines = {}
  for line in string.gmatch(call('HGET', 'errors', row.seq) or '', '[^\n]+') do
    append(lines, line)
  end
  append(lines, digits(now) .. ' ' .. text)
  call('HSET', 'errors', row.seq, table.concat(lines, '\n', math.max(1, #lines - ERRORS_KEPT + 1)))
end

local function fail(row, text)
  append_error(row, text)
  finish(row, FAILED)
end

local function postpone(row, delay)
  row.state, row.due_at, row.wake_at = SCHEDULED, now + delay, now + delay
  work.change(row)
end

local function hand_back(row)
  if row.stop_request then return finish(row, CANCELLED) end
  row.state, row.token, row.started_at = READY, nil, nil
  work.change(row)
end

local routes

local function may_rerun(task)
  routes = routes or cjson.decode(entry(ENTRY_DECLARED, DECLARED_ROUTES) or '{}')
  return not routes[task] or routes[task].rerun ~= false
end

local function rescue(row, spread)
  row.rescues = row.rescues + 1
  if row.stop_request then return finish(row, CANCELLED) end
  row.no_prefetch = true
  if not may_rerun(row.task) then return fail(row, NOT_RERUN) end
  if row.rescues >= MAX_RESCUES then return fail(row, WORKER_LOST) end
  postpone(row, tonumber(string.sub(noise(row), 1, 7), 16) % spread)
end

-- The members before this position are of earlier calls, and no longer bear on the job.
local function first_member(row)
  if row.kind == PIPELINE or row.kind == PARALLEL then return 0 end
  return row.size - (row.kind and 1 or 0)
end

-- Undo `await_child`, once the child has ended. That stays a member.
local function become_task(row)
  row.kind, row.phase, row.failures = nil, nil, nil
end

local function cancel(row, request)
  if FINAL[row.state] then return VERDICT_WRONG_STATE end
  if row.stop_request ~= STOP_REMOVE then row.stop_request = request or STOP_CANCEL end
  work.change(row)
  if row.kind then
    if row.phase ~= CANCELLING then row.phase, row.next_member = CANCELLING, first_member(row) end
    advance_later(row)
  elseif row.state ~= RUNNING then
    finish(row, CANCELLED)
  end
  return VERDICT_OK
end

local function is_retryable(row)
  return row.state == FAILED or row.state == CANCELLED
end

-- Undo a failed or cancelled ending. A job whose turn had come starts again at once.
local function reopen(row, with_members)
  row.state = BLOCKED
  row.finished_at, row.prune_at, row.expires_at, row.stop_request = nil, nil, nil, nil
  work.change(row)
  local parent = work.parent_of(row)
  if parent then
    parent.pending, parent.failures = parent.pending + 1, parent.failures - 1
    if row.awaits_turn and parent.phase == STARTING then
      parent.next_member = math.min(parent.next_member, row.position)
    end
    work.change(parent)
    advance_later(parent)
  end
  if row.kind then
    row.phase = with_members and RETRYING or STARTING
    row.next_member = with_members and first_member(row) or row.size
    if row.kind == CALLER then row.notes = IN_CALL end
    advance_later(row)
  else
    row.attempts, row.rescues, row.notes, row.progress = nil, nil, nil, nil
  end
  if not (row.awaits_turn and row.parent) then
    row.delay, row.due_at = nil, nil
    start(row)
  end
  hold_unique_key(row)
end
