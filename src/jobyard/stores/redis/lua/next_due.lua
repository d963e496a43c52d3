-- needs: base
-- The time, and how long until the first scheduled job of these queues is due.

local soonest
for _, queue in ipairs((arguments())) do
  local wait = time_until_first('wake:' .. queue)
  if wait then soonest = math.min(wait, soonest or wait) end
end
return reply(now, soonest)
