-- needs: base
-- Version 2, second part, one page of a scan: names in place of the coded numbers in each row,
-- `args_size`, a group in front of its row, and the indexes of tasks and groups. Returns the next
-- cursor, how many rows it has read, and how many there are.

local cursor = arguments()

if call('HGET', 'meta', 'version') ~= '+2' then return reply('0', 0, 0) end

local slot_at, stop_at, phase_at, awaits_turn_at, args_size_at = 15, 16, 36, 40, 42
local task_at, group_at = 3, 24
local names = {
  [slot_at] = { nil, 'held', 'waiting' },
  [stop_at] = { 'cancel', 'remove' },
  [phase_at] = { 'cancelling', 'retrying' },
}

local changed = {}

local function migrate(seq, row)
  local group, is_old = row[group_at], false
  call('ZADD', 'task:' .. row[task_at], seq, seq)
  if group then call('ZADD', 'in_group:' .. group, seq, seq) end
  if row[slot_at] == 1 then row[awaits_turn_at] = true end
  for at, by_number in pairs(names) do
    if type(row[at]) == 'number' then row[at], is_old = by_number[row[at]], true end
  end
  local length = call('HSTRLEN', 'args', seq)
  if length >= ARGS_BLOCK then row[args_size_at], is_old = length - length % ARGS_BLOCK, true end
  if is_old or group then
    row[group_at] = nil
    append(changed, seq)
    append(changed, (group and '\0' .. group .. '\0' or '') .. cmsgpack.pack(row))
  end
end

-- A scan may meet a row twice. One that starts with its group is done.
local scan = call('HSCAN', 'jobs', cursor, 'COUNT', MAX_BATCH)
for i = 1, #scan[2], 2 do
  local stored = scan[2][i + 1]
  if string.byte(stored) ~= 0 then migrate(scan[2][i], cmsgpack.unpack(stored)) end
end
call_with_all('HSET', 'jobs', changed)
return reply(scan[1], #scan[2] / 2, call('HLEN', 'jobs'))
