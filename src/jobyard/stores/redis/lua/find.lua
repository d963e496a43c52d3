-- needs: stored_jobs queues
-- A page of jobs. The narrowest indexes give the candidates, and at most `reach` of
-- those are held against the rest of the query.

local query, states, cursor, limit = arguments()

local reach = limit + 1
if query.task or query.group or query.since or query['until'] or query.label or query.parent
  or query.schedule then
  reach = math.max(reach, MAX_BATCH / 2)
end

-- Seqs are negated to list the newest first, so that the candidates always rise.
local sign = query.oldest_first and 1 or -1
local candidates, after, before = {}, cursor and sign * cursor or -math.huge, math.huge

local function keep_first()
  table.sort(candidates)
  for i = #candidates, reach + 1, -1 do candidates[i] = nil end
  before = candidates[reach] or before
end

-- It sorts only when the candidates have doubled, since there may be thousands of queues.
local function consider(seqs)
  for _, seq in ipairs(seqs) do
    local number = sign * seq
    if number > after and number < before then append(candidates, number) end
  end
  if #candidates >= 2 * reach then keep_first() end
end

local function bound(number)
  if math.abs(number) == math.huge then return sign * number > 0 and '+inf' or '-inf' end
  return '(' .. digits(sign * number)
end

local function consider_index(index)
  local command = query.oldest_first and 'ZRANGEBYSCORE' or 'ZREVRANGEBYSCORE'
  consider(call(command, index, bound(after), bound(before), 'LIMIT', 0, reach))
end

local function consider_state(state, queue)
  if state == READY then
    for _, index in ipairs(ready_indexes(queue)) do consider_index(index) end
  elseif state == RUNNING then -- Sorted by lease, but no larger than what workers hold.
    consider(members_of(RUNNING .. ':' .. queue))
  else
    consider_index(state .. ':' .. queue)
  end
end

local wanted_states = set_of(states)

local function matches(row, created_at)
  for _, name in ipairs({ 'queue', 'task', 'group', 'label', 'parent', 'schedule' }) do
    if query[name] and query[name] ~= row[name] then return false end
  end
  return wanted_states[row.state]
    and created_at >= (query.since or 0) and created_at < (query['until'] or math.huge)
end

local function each_state(act)
  for state in pairs(wanted_states) do
    for _, queue in ipairs(query.queue and { query.queue } or members_of('queues:' .. state)) do
      act(state, queue)
    end
  end
end

local narrowest, fewest = nil, 0
each_state(function(state, queue) fewest = fewest + count_of(queue, state) end)
for field, prefix in pairs({
  parent = 'members:', label = 'label:', task = 'task:', group = 'in_group:', schedule = 'schedule:',
}) do
  local count = query[field] and call('ZCARD', prefix .. query[field])
  if count and count <= fewest then narrowest, fewest = prefix .. query[field], count end
end
if narrowest then consider_index(narrowest) else each_state(consider_state) end
keep_first()

local seqs, page, size = {}, {}, 0
for i, number in ipairs(candidates) do seqs[i] = digits(sign * number) end
local packed, identities = fetch('jobs', seqs), fetch('identities', seqs)
for i, seq in ipairs(seqs) do
  local row = unpack_row(packed[i])
  if matches(row, created_at_in(identities[i])) then
    if #page == limit or size >= PAGE_BYTES then
      return reply(stored_jobs(page, true), tonumber(page[#page]))
    end
    append(page, seq)
    size = size + row.args_size + call('HSTRLEN', row.state == COMPLETED and 'results' or 'errors', seq)
  end
end
return reply(stored_jobs(page, true), candidates[reach] and sign * candidates[reach])
