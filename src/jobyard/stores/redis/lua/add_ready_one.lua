-- needs: wake_ups lanes
-- As add_ready.lua, for one job. Without the libraries' lists it takes a third less time. It also
-- leaves any other version of the schema to add.lua.

local call, prefix = redis.call, KEYS[1]
local id, args, batch = unpack(cmsgpack.unpack(ARGV[1]))
local queue, lane = batch.queue, lane_of(batch)

if call('HGET', prefix .. 'meta', 'version') ~= SCHEMA_VERSION
  or call('HEXISTS', prefix .. 'entries:' .. ENTRY_CAPACITY, queue) == 1
  or call('HEXISTS', prefix .. 'seqs', id) == 1 then
  return cmsgpack.pack({ false })
end

local seq, clock = string.format('%d', call('HINCRBY', prefix .. 'meta', 'last_seq', '1')), call('TIME')
call('HSET', prefix .. 'seqs', id, seq)
call('HSET', prefix .. 'identities', seq, string.format('%010d%06d', clock[1], clock[2]) .. id)
call('HSET', prefix .. 'args', seq, args)
call('HSET', prefix .. 'jobs', seq, batch.packed)
call('ZADD', prefix .. 'ready:' .. queue .. ':' .. lane, seq, seq)
if call('ZADD', prefix .. 'lanes:' .. queue, '0', lane) == 1 then
  call('ZADD', prefix .. 'queues:ready', '0', queue)
end
call('ZADD', prefix .. 'task:' .. batch.task, seq, seq)
if batch.label then call('ZADD', prefix .. 'label:' .. batch.label, seq, seq) end
wake_workers()
return cmsgpack.pack({ true })
