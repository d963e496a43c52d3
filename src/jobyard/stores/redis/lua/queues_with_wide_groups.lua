-- needs: base
-- Those of these queues where a job whose group limit is above 1 waits for a slot.

local queues = arguments()

local found = {}
for _, queue in ipairs(queues) do
  if call('EXISTS', 'wide:' .. queue) == 1 then append(found, queue) end
end
return reply(found)
