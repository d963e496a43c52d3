-- needs: rows
-- The rows that a script has loaded and changed. Rules change only rows: `flush` works out what
-- that means for the indexes, and writes each with one command.

local ledger = { wakes = false }
local loaded, keys_by_id, changed = {}, {}, {}

local OWN_KEY = true -- As a score.
local READY_HOLDER, OTHER_HOLDER = -2, -1 -- Scores in a group, ahead of its line.

local function group_index(queue, group)
  return 'group:' .. queue .. ':' .. group
end

-- The indexes that a job belongs in, with its score in each.
local function indexes_of(row)
  local state, queue, scores = row.state, row.queue, {}
  if state == RUNNING then
    scores[RUNNING .. ':' .. queue] = row.lease_until
  elseif state ~= READY then
    scores[state .. ':' .. queue] = OWN_KEY
  elseif row.group then
    scores['ready:' .. queue .. ':grouped'] = OWN_KEY
    scores['turn:' .. queue .. ':' .. row.priority] = row.due_at
  else
    scores['ready:' .. queue .. ':' .. row.priority] = OWN_KEY
  end
  if row.gate == HOLDING then
    scores[group_index(queue, row.group)] = state == READY and READY_HOLDER or OTHER_HOLDER
  elseif row.gate == WAITING then
    scores[group_index(queue, row.group)] = row.due_at
    if row.group_limit > 1 then scores['wide:' .. queue] = OWN_KEY end
  end
  if row.wake_at then
    scores.wake, scores['wake:' .. queue] = row.wake_at, row.wake_at
  end
  if state ~= RUNNING and not FINAL[state] then scores.expiry = row.expires_at end
  if row.parent then scores['members:' .. row.parent] = OWN_KEY end
  if row.label then scores['label:' .. row.label] = OWN_KEY end
  scores.prune = row.prune_at
  return scores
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

-- Members with one score sort as text, so keys are padded where ties must fall in their order.
local function members_in(index, keys)
  local kind = string.sub(index, 1, 5)
  if kind ~= 'turn:' and kind ~= 'group' then return keys end
  local members = {}
  for i = 1, #keys do members[i] = padded(keys[i]) end
  return members
end

local function key_of_member(member)
  return string.match(member, '^0*(.+)')
end

local function extend(list, values)
  local size = #list
  for i = 1, #values do list[size + i] = values[i] end
end

local function add_members(list, score, members)
  local size, text = #list, score ~= OWN_KEY and digits(score)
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

local function reindex(row, keys, additions, removals)
  local before = row.indexes or row.packed and indexes_of(unpack_row(row.packed)) or {}
  local after = row.deleted and {} or indexes_of(row)
  for index in pairs(before) do
    if not after[index] then extend(table_at(removals, index), members_in(index, keys)) end
  end
  for index, score in pairs(after) do
    if score ~= before[index] then
      local members = index == 'prune' and { table.concat(keys, ',') } or members_in(index, keys)
      add_members(table_at(additions, index), score, members)
      ledger.wakes = ledger.wakes or row.state == READY or index == 'wake'
    end
  end
  row.indexes = after
end

-- Note that a row or a bunch is new, or has changed since the last flush.
function ledger.touch(row)
  if not row.touched then
    row.touched = true
    append(changed, row)
  end
end

function ledger.flush()
  if #changed == 0 then return end
  local rows, size, additions, removals = {}, 0, {}, {}
  for _, row in ipairs(changed) do
    local keys = row.keys or { row.key }
    reindex(row, keys, additions, removals)
    local packed = not row.deleted and pack_row(row)
    if packed and packed ~= row.packed then
      for i = 1, #keys do
        rows[size + 1], rows[size + 2] = keys[i], packed
        size = size + 2
      end
    end
    row.packed, row.touched = packed, nil
  end
  changed = {}
  call_with_all('HSET', 'rows', rows)
  write_indexes(additions, removals)
end

function ledger.close()
  ledger.flush()
  if ledger.wakes then wake_workers() end
end

function ledger.adopt(row, key, id)
  row.key, row.id = key, id
  loaded[key], keys_by_id[id] = row, key
end

-- Bunches are read past the loaded rows, so after one has changed these may be stale.
function ledger.forget()
  ledger.flush()
  loaded = {}
end

-- Each job as this script sees it, or false if there is none.
function ledger.load(keys)
  local wanted, rows = {}, {}
  for _, key in ipairs(keys) do
    if key and not loaded[key] then append(wanted, key) end
  end
  local packed, heads = fetch('rows', wanted), fetch('heads', wanted)
  for i, key in ipairs(wanted) do
    if packed[i] then ledger.adopt(unpack_row(packed[i]), key, id_in(heads[i])) end
  end
  for i, key in ipairs(keys) do rows[i] = loaded[key] or false end
  return rows
end

function ledger.by_id(id)
  local key = keys_by_id[id] or call('HGET', 'ids', id)
  return loaded[key] or ledger.load({ key })[1]
end

function ledger.parent_of(row)
  return row.parent and ledger.by_id(row.parent)
end

-- Members are added in order, so the rank of each is its position.
function ledger.children(flow, start, limit)
  return ledger.load(call('ZRANGE', 'members:' .. flow.id, start, start + limit - 1))
end
