-- needs: admission groups
-- How jobs are inserted and started, as in rules/adding.py and rules/rows.py.

local flows_to_advance = { first = 1, last = 0 }

local function advance_later(flow)
  if not flow.awaits_advance then
    flow.awaits_advance = true
    flows_to_advance.last = flows_to_advance.last + 1
    flows_to_advance[flows_to_advance.last] = flow
  end
end

-- Make the changes that start a job: it is new, its turn has come, or it was retried.
local function start_state(row)
  local in_line = row.group and not row.kind
  row.due_at = math.max(now + row.delay, row.due_at or 0)
  row.awaits_turn, row.group_slot = nil, in_line and SLOT_WAITING or nil
  if row.due_at > now then
    row.state, row.wake_at = SCHEDULED, row.due_at
  else
    row.state, row.wake_at = (in_line or row.kind) and BLOCKED or READY, nil
  end
end

local function debounced_until(template, first_call)
  return math.min(now + template.debounce, first_call + (template.max_wait or math.huge))
end

local function new_row(job)
  local template = template_of(job)
  local row = row_of(template)
  row.state, row.awaits_turn, row.due_at, row.pending = BLOCKED, true, template.run_at, row.size
  if template.debounce then row.due_at = debounced_until(template, now) end
  if template.expires_in then row.expires_at = now + template.expires_in end
  row.no_prefetch = row.group_limit > 1 or #job.args > LARGE_ARGS or nil
  row.args_size = args_size_of(#job.args)
  row.parent, row.position, row.cause = job.parent, job.position, job.cause
  row.has_follow_ups = template.follow_ups and true
  return row
end

-- The hash that names a job under its unique key.
local function key_holders(row)
  return row.awaits_turn and 'successors' or 'unique'
end

local function hold_unique_key(row)
  if row.unique then call('HSET', key_holders(row), row.unique, row.id) end
end

-- Store whole trees, with every job started whose turn it already is.
local function insert(jobs)
  if #jobs == 0 then return end
  local ids, args, listed, started_flows = {}, {}, {}, {}
  for i, job in ipairs(jobs) do ids[i], args[i], listed[job.id] = job.id, job.args, true end
  local seqs = register(ids, args)
  for i, job in ipairs(jobs) do
    local row = new_row(job)
    work.track(row, seqs[i], job.id)
    local around = started_flows[job.parent]
    local has_turn = around == PARALLEL or (around and row.position == 0)
    if has_turn or not (listed[job.parent] or job.is_successor) then start_state(row) end
    if row.state == BLOCKED and row.group_slot == SLOT_WAITING then
      note_group(row)
    elseif row.state == BLOCKED and not row.awaits_turn then
      started_flows[job.id] = row.kind
      if row.kind == PARALLEL then row.next_member = row.size end
      if row.size == 0 then advance_later(row) end -- No member will ever end it.
    end
    hold_unique_key(row)
    if row.has_follow_ups then call('HSET', 'follow_ups', row.seq, row.follow_ups) end
    work.change(row)
  end
  work.flush()
end

-- Make a job that has not started into this debounced one. It stays with its schedule, if any.
local function replace(row, job)
  local new = new_row(job)
  new.due_at = debounced_until(template_of(job), created_at_in(call('HGET', 'identities', row.seq)))
  local was_due = row.is_throttled or row.state ~= SCHEDULED
  local is_moved = row.queue ~= new.queue or row.group ~= new.group
  note_group(row)
  local schedule = row.schedule
  for name in pairs(COPIED_FIELDS) do row[name] = rawget(new, name) end
  row.schedule = schedule
  row.args_size, row.no_prefetch, row.cause = new.args_size, new.no_prefetch, new.cause
  row.has_follow_ups = new.has_follow_ups
  call('HSET', 'args', row.seq, job.args)
  if row.has_follow_ups then call('HSET', 'follow_ups', row.seq, row.follow_ups) end
  if row.awaits_turn then
    row.due_at = new.due_at
  elseif is_moved or new.due_at > now or not was_due then -- Otherwise it keeps its place.
    row.due_at, row.is_throttled = new.due_at, nil
    start_state(row)
  end
  note_group(row)
  work.change(row)
end

local function store(fresh, replacements)
  insert(fresh)
  for row, job in pairs(replacements) do replace(row, job) end
end

-- Add follow-ups or a schedule's tick, which a full queue must not refuse.
local function add_without_capacity(jobs)
  local ids, fresh, _, replacements = admit(jobs)
  store(fresh, replacements)
  return ids
end
