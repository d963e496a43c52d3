-- needs: identities lanes
-- Add jobs that need only an insert. It adds none, and says so, if an id is taken or a queue has a
-- capacity: add.lua deals with those. `numbers` says which batch each job is in, unless there is
-- one. The unit of work would double the time, so this writes the indexes itself.

local ids, args, batches, numbers = arguments()

for i = 1, #batches do
  if entry(ENTRY_CAPACITY, batches[i].queue) then return reply(false) end
end
for _, stored in ipairs(fetch('seqs', ids)) do
  if stored then return reply(false) end
end

local rows = {}
for i, seq in ipairs(register(ids, args)) do
  local batch = batches[numbers[i] or 1]
  batch.scored = batch.scored or {}
  local scored, size = batch.scored, #batch.scored
  scored[size + 1], scored[size + 2] = seq, seq
  rows[2 * i - 1], rows[2 * i] = seq, batch.packed
end
call_with_all('HSET', 'jobs', rows)

for _, batch in ipairs(batches) do
  local queue, lane = batch.queue, lane_of(batch)
  call_with_all('ZADD', 'ready:' .. queue .. ':' .. lane, batch.scored)
  if call('ZADD', 'lanes:' .. queue, '0', lane) == 1 then call('ZADD', 'queues:ready', '0', queue) end
  call_with_all('ZADD', 'task:' .. batch.task, batch.scored)
  if batch.label then call_with_all('ZADD', 'label:' .. batch.label, batch.scored) end
end
wake_workers()
return reply(true)
