-- needs: rows lanes
-- Which indexes a job belongs in, and how they are brought in step with its row.

local OWN_SEQ = true -- This stands for a score that is the job's own seq.
local READY_HOLDER, OTHER_HOLDER = -2, -1 -- These scores come before a group's line.
local NONE = {}

local function group_index(queue, group)
  return 'group:' .. queue .. ':' .. group
end

-- The indexes that a job belongs in, with its score in each, apart from those of its group.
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
  if row.group_slot == SLOT_WAITING and row.group_limit > 1 then scores['wide:' .. queue] = OWN_SEQ end
  if row.is_throttled then scores['throttled:' .. queue] = OWN_SEQ end
  if row.wake_at then
    scores.wake, scores['wake:' .. queue] = row.wake_at, row.wake_at
  end
  if state ~= RUNNING and not FINAL[state] then scores.expiry = row.expires_at end
  if row.parent then scores['members:' .. row.parent] = OWN_SEQ end
  if row.label then scores['label:' .. row.label] = OWN_SEQ end
  if row.schedule then scores['schedule:' .. row.schedule] = OWN_SEQ end
  scores['task:' .. row.task] = OWN_SEQ
  scores.by_prune = row.prune_at
  return scores
end

-- The same for the indexes of its group, by what comes before the group in their names.
local function group_indexes_of(row)
  if not row.group then return NONE end
  local scores = { ['in_group:'] = OWN_SEQ }
  if row.group_slot == SLOT_HELD then
    local is_next = row.state == READY or row.is_throttled
    scores[group_index(row.queue, '')] = is_next and READY_HOLDER or OTHER_HOLDER
  elseif row.group_slot == SLOT_WAITING then
    scores[group_index(row.queue, '')] = row.due_at
  end
  if row.is_throttled then scores['throttled:' .. row.queue .. ':'] = OWN_SEQ end
  return scores
end

-- Remember where a row is listed, for `reindex` to compare.
local function note_indexes(row)
  row.indexes, row.group_indexes, row.indexed_group = indexes_of(row), group_indexes_of(row), row.group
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

-- Changes that have yet to be written: by index, the scores and members to add and the members to
-- remove; and the same for the indexes of groups, by their prefix and then by group.
local function no_changes()
  return { additions = {}, removals = {}, group_additions = {}, group_removals = {} }
end

local function write_group_indexes(changes)
  for prefix, by_group in pairs(changes.group_removals) do
    local directory, added = directory_of(prefix), changes.group_additions[prefix] or NONE
    for group, members in pairs(by_group) do
      local index = prefix .. group
      call_with_all('ZREM', index, members)
      if directory and not added[group] and call('EXISTS', index) == 0 then
        append(table_at(changes.removals, directory), group)
      end
    end
  end
  for prefix, by_group in pairs(changes.group_additions) do
    for group, scored in pairs(by_group) do call_with_all('ZADD', prefix .. group, scored) end
  end
end

local function write_indexes(changes)
  write_group_indexes(changes)
  local additions, directories = changes.additions, no_changes()
  for index, members in pairs(changes.removals) do
    call_with_all('ZREM', index, members)
    local directory, name = directory_of(index)
    if directory and not additions[index] and call('EXISTS', index) == 0 then
      append(table_at(directories.removals, directory), name)
    end
  end
  for index, scored in pairs(additions) do
    local directory, name = directory_of(index)
    if directory and call('EXISTS', index) == 0 then
      add_members(table_at(directories.additions, directory), 0, { name })
    end
    call_with_all('ZADD', index, scored)
  end
  if next(directories.additions) or next(directories.removals) then write_indexes(directories) end
end

local function reindex_groups(row, seqs, before, old_group, changes)
  local after, has_moved = row.group_indexes, row.group ~= old_group
  for prefix in pairs(before) do
    if has_moved or not after[prefix] then
      local by_group, groups = table_at(changes.group_removals, prefix), row.groups or { old_group }
      for i, member in ipairs(members_in(prefix, seqs)) do
        local list = by_group[groups[i]]
        if list then append(list, member) else by_group[groups[i]] = { member } end
      end
    end
  end
  for prefix, score in pairs(after) do
    if has_moved or score ~= before[prefix] then
      local by_group, groups = table_at(changes.group_additions, prefix), row.groups or { row.group }
      local text = score ~= OWN_SEQ and digits(score)
      for i, member in ipairs(members_in(prefix, seqs)) do
        local list, scored = by_group[groups[i]], { text or member, member }
        if list then extend(list, scored) else by_group[groups[i]] = scored end
      end
      local directory = (has_moved or not before[prefix]) and directory_of(prefix)
      if directory then add_members(table_at(changes.additions, directory), 0, groups) end
    end
  end
end

-- Move the jobs of a row to the indexes that it now belongs in. Returns whether to wake workers.
local function reindex(row, seqs, changes)
  local before, group_before, old_group = row.indexes or NONE, row.group_indexes or NONE, row.indexed_group
  if row.deleted then row.indexes, row.group_indexes = NONE, NONE else note_indexes(row) end
  local after, wakes = row.indexes, false
  for index in pairs(before) do
    if not after[index] then extend(table_at(changes.removals, index), members_in(index, seqs)) end
  end
  for index, score in pairs(after) do
    if score ~= before[index] then
      local members = index == 'by_prune' and { table.concat(seqs, ',') } or members_in(index, seqs)
      add_members(table_at(changes.additions, index), score, members)
      wakes = wakes or row.state == READY or index == 'wake'
    end
  end
  if row.group or old_group then reindex_groups(row, seqs, group_before, old_group, changes) end
  return wakes
end
