-- needs: ledger queues
-- Add jobs that are ready at once and tied to nothing. They come as columns, and `kinds` holds
-- the number of each job's profile. It adds none, and says so, if an id is that of a removed job
-- that lingers: add.lua deals with those.

local ids, args, kinds, profiles, waive_capacity = arguments()

local stored, seen, count, arrivals = fetch('ids', ids), {}, 0, {}
local new_ids, new_args, new_kinds = {}, {}, {}
for i = 1, #ids do
  local id = ids[i]
  if stored[i] then
    if unpack_row(call('HGET', 'rows', stored[i])).stop == REMOVE then return reply(nil, false) end
  elseif not seen[id] then
    seen[id], count = true, count + 1
    new_ids[count], new_args[count], new_kinds[count] = id, args[i], kinds[i]
    local queue = profiles[kinds[i]].queue
    arrivals[queue] = (arrivals[queue] or 0) + 1
  end
end
local full = not waive_capacity and overfull_queue(arrivals) or nil
if full or count == 0 then return reply(full, true) end

local bunches = {}
for i, key in ipairs(register(new_ids, new_args)) do
  local bunch = bunches[new_kinds[i]]
  if not bunch then
    local profile = profiles[new_kinds[i]]
    bunch = setmetatable({
      state = READY, queue = profile.queue, task = profile.task, priority = profile.priority,
      options = profile.options, keys = {},
    }, ROW)
    bunches[new_kinds[i]] = bunch
    ledger.touch(bunch)
  end
  bunch.keys[#bunch.keys + 1] = key
end
ledger.close()
return reply(nil, true)
