-- needs: unit_of_work
-- Which job of a group gets the next slot, as in rules/groups.py.

local noted_groups = {}

local function note_group(row)
  if not row.group then return end
  local prefix = group_index(row.queue, '')
  for _, group in ipairs(row.groups or { row.group }) do noted_groups[prefix .. group] = true end
end

local function holders_of(index)
  return call('ZCOUNT', index, READY_HOLDER, OTHER_HOLDER)
end

local function ready_holders_of(index)
  return call('ZCOUNT', index, READY_HOLDER, READY_HOLDER)
end

local function release(row)
  row.state, row.is_throttled, row.due_at, row.wake_at = READY, nil, math.min(row.due_at, now), nil
  work.change(row)
end

local function first_in_line(index)
  local member = call('ZRANGEBYSCORE', index, '0', '+inf', 'LIMIT', '0', '1')[1]
  return member and seq_of_member(member)
end

-- Whether the head of a line may start, once its group has no ready job.
local function has_slot(head, holders)
  return holders < head.group_limit and (head.state == BLOCKED or head.due_at <= now)
end

-- The seq at the head of a group's line, and how many jobs hold its slots.
local function head_and_holders(index)
  local first = call('ZRANGE', index, '0', '0', 'WITHSCORES')
  if not first[1] then return nil end
  if string.sub(first[2], 1, 1) ~= '-' then return seq_of_member(first[1]), 0 end
  local seq = first_in_line(index)
  return seq, seq and holders_of(index)
end

-- Make the head of each noted group ready if it may start.
local function fill_slots()
  if not next(noted_groups) then return end
  work.forget()
  local indexes, seqs, holders, count = {}, {}, {}, 0
  for index in pairs(noted_groups) do
    local seq, held = head_and_holders(index)
    if seq then
      count = count + 1
      indexes[count], seqs[count], holders[count] = index, seq, held
    end
  end
  noted_groups = {}
  local heads, groups = shared_rows(seqs, {})
  local batches = {}
  for i, head in ipairs(heads) do
    if has_slot(head, holders[i]) and (holders[i] == 0 or ready_holders_of(indexes[i]) == 0) then
      if not head.seqs then append(batches, head) end
      add_to_batch(head, seqs[i], groups[i])
    end
  end
  for _, batch in ipairs(batches) do
    batch.state, batch.group_slot, batch.due_at, batch.wake_at = READY, SLOT_HELD, now, nil
    work.change(batch)
  end
end
