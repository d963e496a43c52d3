-- needs: indexes
-- The rows that a script has loaded and changed, as in rules/unit_of_work.py. Rules change only
-- rows: `flush` works out what that means for the indexes, and writes it.

-- `budget` is how many more members of flows it may visit.
local work = { wakes = false, budget = MAX_BATCH }
local loaded, seqs_by_id, changed = {}, {}, {}

local BUDGET_PER_JOB = 10

local function load_row(stored)
  local row = unpack_row(stored)
  note_indexes(row)
  return row
end

-- The row and the group of each of these jobs, or false for a row that is missing. Jobs whose rows
-- are equal get the same one, also if it is in `shared`, so that they can change as one batch.
local function shared_rows(seqs, shared)
  local rows, groups = fetch('jobs', seqs), {}
  for i = 1, #rows do
    local stored = rows[i]
    local row = shared[stored]
    if stored and not row then
      local packed, group = split_group(stored)
      -- A batch has jobs with groups or jobs without, never both.
      local alike = group and table_at(shared, 'grouped') or shared
      row = alike[packed] or load_row(stored)
      alike[packed], groups[i] = row, group
    end
    rows[i] = row or false
  end
  return rows, groups
end

-- Returns a batch for each set of these jobs whose rows are the same, and the missing seqs.
local function load_batches(seqs)
  local rows, groups = shared_rows(seqs, {})
  local batches, missing = {}, {}
  for i = 1, #rows do
    local row = rows[i]
    if not row then
      append(missing, seqs[i])
    elseif row.seqs and not row.groups then -- The call would cost more than the rest of the loop.
      row.seqs[#row.seqs + 1] = seqs[i]
    else
      if not row.seqs then append(batches, row) end
      add_to_batch(row, seqs[i], groups[i])
    end
  end
  return batches, missing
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
  local rows, size, changes = {}, 0, no_changes()
  for _, row in ipairs(changed) do
    local seqs, groups, has_moved = row.seqs or { row.seq }, row.groups, row.group ~= row.indexed_group
    work.wakes = reindex(row, seqs, changes) or work.wakes
    local packed = not row.deleted and pack_row(row)
    if packed and (packed ~= row.packed or has_moved) then
      local stored = with_group(packed, row.group)
      for i = 1, #seqs do
        rows[size + 1], rows[size + 2] = seqs[i], groups and with_group(packed, groups[i]) or stored
        size = size + 2
      end
    end
    row.packed, row.is_changed = packed, nil
  end
  changed = {}
  call_with_all('HSET', 'jobs', rows)
  write_indexes(changes)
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
