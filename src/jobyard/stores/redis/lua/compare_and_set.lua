-- needs: flows entries
-- If some entries have the expected values, change some and add jobs, waiving capacity.

local expected, changes, jobs = arguments()

if not are_as_expected(expected) then return reply(false) end

local job_ids = set_of(add_without_capacity(jobs))
for _, change in ipairs(changes) do
  local kind, name, value, lifetime, not_before, due_at, if_not_added = unpack(change, 1, 7)
  if if_not_added and not job_ids[if_not_added[1]] then value = if_not_added[2] end
  put_entry(kind, name, value, lifetime and math.max(now, not_before) + lifetime, due_at)
  work.wakes = work.wakes or kind == ENTRY_QUEUE
end
conclude()
return reply(true)
