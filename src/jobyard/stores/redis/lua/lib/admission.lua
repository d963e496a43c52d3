-- needs: queues records
-- Which new jobs the store takes, as in admission.py. Nothing here writes.

-- The job that a new one with the same key meets: the successor, or else the holder. `pending` is
-- its row, if it is a task that has not started.
local function latest_of(key)
  local holder = call('HGET', 'unique', key)
  if not holder then return nil end
  local row = work.by_id(call('HGET', 'successors', key) or holder)
  local is_pending = not (row.kind or row.token or row.attempts > 0 or summary_of(row).count > 0)
  return {
    id = row.id, is_successor = row.awaits_turn, is_stopping = row.stop_request,
    pending = is_pending and row,
  }
end

-- Returns the id that each tree will be known by, the jobs that are new, whether each tree is, and
-- by row the debounced job that is to replace it. A successor is marked `is_successor`.
local function admit(jobs)
  local ids, fresh, are_new, replacements, latest, seen = {}, {}, {}, {}, {}, {}
  for _, job in ipairs(jobs) do
    if not job.parent then append(ids, job.id) end
  end
  local stored, tree, is_new = fetch('seqs', ids), 0, false
  for _, job in ipairs(jobs) do
    if not job.parent then
      tree = tree + 1
      is_new = not stored[tree] and not seen[job.id]
      local template = template_of(job)
      local key, is_debounced = is_new and template.unique, template.debounce
      local met = key and (latest[key] or latest_of(key))
      if met and is_debounced and met.fresh then
        local merged = {}
        for name, value in pairs(template) do merged[name] = value end
        merged.schedule = template_of(met.fresh).schedule
        met.fresh.args, met.fresh.profile, met.fresh.cause = job.args, merged, job.cause
        is_new = false
      elseif met and is_debounced and met.pending then
        replacements[met.pending], is_new = job, false
      elseif met then
        is_new = (is_debounced or met.is_stopping) and not met.is_successor or false
        job.is_successor = true
      end
      if is_new then seen[job.id] = true elseif met then ids[tree] = met.id end
      if is_new and key then
        latest[key] = { id = job.id, is_successor = met, fresh = not template.kind and job }
      end
      are_new[tree] = is_new
    end
    if is_new then append(fresh, job) end
  end
  return ids, fresh, are_new, replacements
end

-- Returns a queue that has no room for its new jobs, with its capacity, or else nil.
local function check_capacity(jobs)
  local arrivals = {}
  for _, job in ipairs(jobs) do
    local queue = template_of(job).queue
    arrivals[queue] = (arrivals[queue] or 0) + 1
  end
  for queue, count in pairs(arrivals) do
    local capacity = tonumber(entry(ENTRY_CAPACITY, queue) or '')
    for _, state in ipairs(capacity and { SCHEDULED, BLOCKED, READY, RUNNING } or {}) do
      count = count + count_of(queue, state)
    end
    if capacity and count > capacity then return { queue, capacity } end
  end
end
