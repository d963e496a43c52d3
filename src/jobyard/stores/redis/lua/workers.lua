-- needs: base

local workers = fetch('workers', call('ZRANGEBYSCORE', 'stale:workers', '(' .. digits(now), '+inf'))
for i, packed in ipairs(workers) do workers[i] = cmsgpack.unpack(packed) end
return reply(workers)
