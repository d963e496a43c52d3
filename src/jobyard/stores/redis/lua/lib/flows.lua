-- needs: endings
-- How a flow walks over its children, as in transactional/flows.py. A walk that is cut short keeps
-- its cursor and gets a `wake_at`, so the sweep carries on.

local budget, cut_short = STEP, false

local function end_flow(flow)
  if flow.stop > 0 then
    finish(flow, CANCELLED)
  elseif flow.failures > flow.max_failures then
    fail(flow, FLOW_FAILED)
  else
    finish(flow, COMPLETED)
  end
end

local function step_pipeline(flow)
  for _, step in ipairs(ledger.children(flow, flow.cursor, 2)) do
    if is_retryable(step) then
      flow.phase = CANCELLING
      return true
    end
    if step.state ~= COMPLETED then
      if step.gate == DORMANT then start(step) end
      return false
    end
    flow.cursor = flow.cursor + 1
  end
  return flow.cursor < flow.size
end

local function walk(flow)
  if flow.cursor >= flow.size then
    if flow.phase ~= REVIVING then return false end
    flow.phase, flow.cursor = STARTING, 0
    return true
  end
  local children = ledger.children(flow, flow.cursor, STEP)
  budget = budget - #children
  for _, child in ipairs(children) do
    if flow.phase == REVIVING then
      if is_retryable(child) then revive(child, true) end
    elseif not FINAL[child.state] then
      if flow.phase == CANCELLING then
        cancel(child, CANCEL)
      elseif child.gate == DORMANT then
        start(child)
      end
    end
  end
  flow.cursor = math.min(flow.size, flow.cursor + STEP)
  return true
end

local function advance(flow)
  if FINAL[flow.state] then return end
  ledger.touch(flow)
  if budget <= 0 then
    cut_short, flow.wake_at = true, now
    return
  end
  budget = budget - 1
  local walk_on
  if flow.phase == STARTING and (flow.state ~= BLOCKED or flow.gate == DORMANT) then
    walk_on = false
  elseif flow.phase ~= REVIVING and flow.pending == 0 then
    return end_flow(flow)
  elseif flow.phase == STARTING and flow.kind ~= PARALLEL then
    walk_on = step_pipeline(flow)
  else
    walk_on = walk(flow)
  end
  if walk_on then
    advance_later(flow)
  else
    flow.wake_at = flow.state == SCHEDULED and flow.due_at or nil
  end
end

local function tell_parents()
  for _, row in ipairs(ended_members) do
    local flow = ledger.parent_of(row)
    flow.pending = flow.pending - 1
    if row.state ~= COMPLETED then flow.failures = flow.failures + 1 end
    flow.holds_cause = flow.holds_cause or row.is_cause or row.holds_cause
    ledger.touch(flow)
    advance_later(flow)
  end
  ended_members = {}
end

local function propagate()
  while true do
    local flow = flows_to_advance[flows_to_advance.first]
    if #ended_members > 0 then
      tell_parents()
    elseif flow then
      flows_to_advance.first, flow.awaits_advance = flows_to_advance.first + 1, nil
      advance(flow)
    elseif #follow_ups > 0 then
      local _, fresh = unstored(follow_ups)
      follow_ups = {}
      insert(fresh)
    else
      return
    end
  end
end

-- Work through all that the moves so far have set off, and write it.
local function conclude()
  propagate()
  admit()
  write_history()
  ledger.close()
end
