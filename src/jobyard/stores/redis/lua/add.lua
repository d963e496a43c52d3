-- needs: flows queues
-- Add any jobs. The one refusal comes before the first write.

local jobs, waive_capacity = arguments()

local ids, fresh = unstored(jobs)
local arrivals = {}
for _, job in ipairs(fresh) do
  arrivals[job.profile.queue] = (arrivals[job.profile.queue] or 0) + 1
end
local full = not waive_capacity and overfull_queue(arrivals) or nil
if not full then
  insert(fresh)
  conclude()
end
return reply(full, ids)
