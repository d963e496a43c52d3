-- needs: ledger
-- A group has one admitted job waiting at a time, and claiming that admits the next. This keeps
-- its order whatever the priorities, and makes groups take turns.

local noted_groups = {}

local function note_group(row)
  if row.group then noted_groups[group_index(row.queue, row.group)] = true end
end

local function holders_of(index)
  return call('ZCOUNT', index, READY_HOLDER, OTHER_HOLDER)
end

local function first_in_line(index)
  local member = call('ZRANGEBYSCORE', index, '0', '+inf', 'LIMIT', '0', '1')[1]
  return member and key_of_member(member)
end

local function has_slot_for(head, index)
  local holders = holders_of(index)
  return holders == 0
    or holders < head.group_limit and call('ZCOUNT', index, READY_HOLDER, READY_HOLDER) == 0
end

-- Make the head of each noted group ready if it may start. Returns how many were.
local function admit()
  ledger.flush()
  local indexes, keys, admitted = {}, {}, 0
  for index in pairs(noted_groups) do
    local key = first_in_line(index)
    if key then
      append(indexes, index)
      append(keys, key)
    end
  end
  noted_groups = {}
  for i, head in ipairs(ledger.load(keys)) do
    if (head.state == BLOCKED or head.due_at <= now) and has_slot_for(head, indexes[i]) then
      head.state, head.gate, head.due_at, head.wake_at = READY, HOLDING, now, nil
      ledger.touch(head)
      admitted = admitted + 1
    end
  end
  return admitted
end
