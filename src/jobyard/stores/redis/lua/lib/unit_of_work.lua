-- needs: rows lanes
-- The rows that a script has loaded and changed, as in rules/unit_of_work.py. Rules change only
-- rows: `flush` works out what that means for the indexes, and writes each with one command.

-- `budget` is how many more members of flows it may visit.
local work = { wakes = false, budget = MAX_BATCH }
local loaded, seqs_by_id, changed = {}, {}, {}

local BUDGET_PER_JOB = 10
local OWN_SEQ = true -- This stands for a score that is the job's own seq.
local READY_HOLDER, OTHER_HOLDER = -2, -1 -- These scores come before a group's line.

local function group_index(queue, group)
  return 'group:' .. queue .. ':' .. group
end

-- The indexes that a job belongs in, with its score in each.
local function indexes_of(row)
  local state, queue, scores = row.state, row.queue, {}
  if state == RUNNING then
    scores[RUNNING .. ':' .. queue] = row.lease_until
  elseif state ~= READY then
    scores[state .. ':' .. queue] = OWN_SEQ
  elseif row.group then
    scores['ready:' .. queue .. ':' .. GROUPED_LANE] = OWN_SEQ
    scores['turn:' .. queue .. ':' .. lane_of(row)] = row.due_at
  else
    scores['ready:' .. queue .. ':' .. lane_of(row)] = OWN_SEQ
  end
  if row.group_slot == SLOT_HELD then
    local is_next = state == READY or row.is_throttled
    scores[group_index(queue, row.group)] = is_next and READY_HOLDER or OTHER_HOLDER
  elseif row.group_slot == SLOT_WAITING then
    scores[group_index(queue, row.group)] = row.due_at
    if row.group_limit > 1 then scores['wide:' .. queue] = OWN_SEQ end
  end
  if row.is_throttled then
    scores['throttled:' .. queue], scores['throttled:' .. queue .. ':' .. row.group] = OWN_SEQ, OWN_SEQ
  end
  if row.wake_at then
    scores.wake, scores['wake:' .. queue] = row.wake_at, row.wake_at
  end
  if state ~= RUNNING and not FINAL[state] then scores.expiry = row.expires_at end
  if row.parent then scores['members:' .. row.parent] = OWN_SEQ end
  if row.label then scores['label:' .. row.label] = OWN_SEQ end
  if row.group then scores['in_group:' .. row.group] = OWN_SEQ end
  if row.schedule then scores['schedule:' .. row.schedule] = OWN_SEQ end
  scores['task:' .. row.task] = OWN_SEQ
  scores.by_prune = row.prune_at
  return scores
end

-- A row that may be changed. It remembers its indexes, for `flush` to compare.
local function load_row(packed)
  local row = unpack_row(packed)
  row.indexes = indexes_of(row)
  return row
end

-- Returns a batch for each set of these jobs whose rows are the same, and the missing seqs.
local function load_batches(seqs)
  local batches, by_packed, missing = {}, {}, {}
  local packed = fetch('jobs', seqs)
  for i = 1, #seqs do
    local alike = by_packed[packed[i]]
    if alike then
      alike[#alike + 1] = seqs[i]
    elseif packed[i] then
      local batch = load_row(packed[i])
      batch.seqs = { seqs[i] }
      by_packed[packed[i]] = batch.seqs
      append(batches, batch)
    else
      append(missing, seqs[i])
    end
  end
  return batches, missing
end

-- The directory that lists an index for as long as it is not empty, and its name there.
local function directory_of(index)
  local kind, queue, rest = string.match(index, '^(%l+):([^:]*):?(.*)')
  if kind == 'ready' then return 'lanes:' .. queue, rest end
  if kind == 'turn' then return 'turns:' .. queue, rest end
  if kind == 'group' then return 'groups:' .. queue, rest end
  if kind == 'lanes' then return 'queues:ready', queue end
  if FINAL[kind] or kind == RUNNING or kind == SCHEDULED or kind == BLOCKED then
    return 'queues:' .. kind, queue
  end
end

-- Members with one score sort as text, so seqs are padded where ties must fall in their order.
local function members_in(index, seqs)
  local kind = string.sub(index, 1, 5)
  if kind ~= 'turn:' and kind ~= 'group' then return seqs end
  local members = {}
  for i = 1, #seqs do members[i] = padded(seqs[i]) end
  return members
end

local function seq_of_member(member)
  return string.match(member, '^0*(.+)')
end

local function extend(list, values)
  local size = #list
  for i = 1, #values do list[size + i] = values[i] end
end

local function add_members(list, score, members)
  local size, text = #list, score ~= OWN_SEQ and digits(score)
  for i = 1, #members do
    list[size + 2 * i - 1], list[size + 2 * i] = text or members[i], members[i]
  end
end

local function write_indexes(additions, removals)
  local listed, unlisted = {}, {}
  for index, members in pairs(removals) do
    call_with_all('ZREM', index, members)
    local directory, name = directory_of(index)
    if directory and not additions[index] and call('EXISTS', index) == 0 then
      append(table_at(unlisted, directory), name)
    end
  end
  for index, scored in pairs(additions) do
    local directory, name = directory_of(index)
    if directory and call('EXISTS', index) == 0 then
      add_members(table_at(listed, directory), 0, { name })
    end
    call_with_all('ZADD', index, scored)
  end
  if next(listed) or next(unlisted) then write_indexes(listed, unlisted) end
end

local function reindex(row, seqs, additions, removals)
  local before, after = row.indexes or {}, row.deleted and {} or indexes_of(row)
  for index in pairs(before) do
    if not after[index] then extend(table_at(removals, index), members_in(index, seqs)) end
  end
  for index, score in pairs(after) do
    if score ~= before[index] then
      local members = index == 'by_prune' and { table.concat(seqs, ',') } or members_in(index, seqs)
      add_members(table_at(additions, index), score, members)
      work.wakes = work.wakes or row.state == READY or index == 'wake'
    end
  end
  row.indexes = after
end

-- Note that a row or a batch is new, or has changed since the last flush.
function work.change(row)
  if not row.is_changed then
    row.is_changed = true
    append(changed, row)
  end
end

function work.flush()
  if #changed == 0 then return end
  local rows, size, additions, removals = {}, 0, {}, {}
  for _, row in ipairs(changed) do
    local seqs = row.seqs or { row.seq }
    reindex(row, seqs, additions, removals)
    local packed = not row.deleted and pack_row(row)
    if packed and packed ~= row.packed then
      for i = 1, #seqs do
        rows[size + 1], rows[size + 2] = seqs[i], packed
        size = size + 2
      end
    end
    row.packed, row.is_changed = packed, nil
  end
  changed = {}
  call_with_all('HSET', 'jobs', rows)
  write_indexes(additions, removals)
end

function work.close()
  work.flush()
  if work.wakes then wake_workers() end
end

-- Add to the budget, so that a batch of small flows is not cut short.
function work.allow_for(jobs)
  work.budget = work.budget + BUDGET_PER_JOB * jobs
end

function work.track(row, seq, id)
  row.seq, row.id = seq, id
  loaded[seq], seqs_by_id[id] = row, seq
end

-- Drop the loaded rows. `load_batches` bypasses them, so they are stale once a batch has changed.
function work.forget()
  work.flush()
  loaded = {}
end

-- Each job as this script sees it, or false if there is none.
function work.load(seqs)
  local wanted, rows = {}, {}
  for _, seq in ipairs(seqs) do
    if seq and not loaded[seq] then append(wanted, seq) end
  end
  local packed, identities = fetch('jobs', wanted), fetch('identities', wanted)
  for i, seq in ipairs(wanted) do
    if packed[i] then work.track(load_row(packed[i]), seq, id_in(identities[i])) end
  end
  for i, seq in ipairs(seqs) do rows[i] = loaded[seq] or false end
  return rows
end

function work.by_id(id)
  local seq = seqs_by_id[id] or call('HGET', 'seqs', id)
  return loaded[seq] or work.load({ seq })[1]
end

function work.parent_of(row)
  return row.parent and work.by_id(row.parent)
end

-- Members are added in order, so the rank of each is its position.
function work.members(flow, start, limit)
  return work.load(call('ZRANGE', 'members:' .. flow.id, start, start + limit - 1))
end
