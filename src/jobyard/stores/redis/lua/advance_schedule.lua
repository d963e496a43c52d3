-- needs: flows

local name, before, after, next_at, jobs = arguments()

if (call('HGET', 'schedules', name) or nil) ~= before then return reply(false) end
call('HSET', 'schedules', name, after)
call('ZADD', 'stale:schedules', digits(math.max(next_at, now) + math.max(keep_failed(), DAY)), name)
local _, fresh = unstored(jobs)
insert(fresh)
conclude()
return reply(true)
