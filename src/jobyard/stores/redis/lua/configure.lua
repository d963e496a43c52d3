-- needs: base
-- Drop some of a queue's settings, and then set some.

local queue, dropped, settings = arguments()

call_with_all('HDEL', 'settings:' .. queue, dropped)
for name, value in pairs(settings) do call('HSET', 'settings:' .. queue, name, value) end
call('ZADD', 'queues:configured', 0, queue)
wake_workers()
return reply(true)
