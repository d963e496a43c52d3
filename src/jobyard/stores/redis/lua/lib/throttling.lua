-- needs: rates group_entries unit_of_work
-- How a claim enforces the rates, holds and pauses of groups, as in rules/throttling.py.

local allowances = {}

local function limits_groups(queue, settings)
  if settings.group_rate then return true end
  local holds = PREFIX .. 'entries:' .. group_kind(ENTRY_GROUP_HOLD, queue)
  return call('EXISTS', 'entries:' .. group_kind(ENTRY_GROUP, queue), holds) > 0
end

-- `left` is how many more jobs the group may give to this claim.
local function allowance_of(queue, group, settings)
  local index = group_index(queue, group)
  if allowances[index] then return allowances[index] end
  local stored = entry(group_kind(ENTRY_GROUP, queue), group)
  local own = stored and cjson.decode(stored) or {}
  local limits = { rate = settings.group_rate, per = settings.group_per }
  for name, value in pairs(own.overrides or {}) do limits[name] = value ~= cjson.null and value or nil end
  local one = {
    queue = queue, group = group, is_paused = own.paused, held_until = held_until(queue, group),
    rate = limits.rate, left = math.huge, taken = 0, refused = {},
  }
  if one.rate then
    one.window = load_window(group_kind(ENTRY_GROUP_RATE, queue), group, one.rate, limits.per)
    one.left = one.window.allowance
  end
  if one.is_paused or one.held_until > now then one.left = 0 end
  allowances[index] = one
  return one
end

-- Near its rate, a job that was claimed ahead and handed back would spend another's start.
local function is_near_rate(one)
  return one.rate and 2 * (one.left - 1) < one.rate
end

-- A job that the worker will only defer spends nothing, so its group is still open afterwards.
local function take_from(one, is_deferred)
  one.left = one.left - 1
  if is_deferred then one.is_open = true else one.taken = one.taken + 1 end
end

local function throttle(one)
  local opens_at, period = one.held_until, 0
  if one.window and one.window.allowance <= 0 then
    opens_at, period = math.max(opens_at, now + opens_in(one.window)), one.window.period
  end
  for place, row in ipairs(work.load(one.refused)) do
    row.state, row.is_throttled = one.is_paused and BLOCKED or SCHEDULED, true
    if not one.is_paused then -- Waking them all in each window would only throttle most again.
      row.due_at = opens_at + math.floor((place - 1) / (one.rate or 1)) * period
      row.wake_at = row.due_at
    end
    work.change(row)
  end
end

-- Count the claimed jobs, and throttle the refused.
local function close_allowances()
  for _, one in pairs(allowances) do
    local window = one.window
    if window and one.taken > 0 then
      spend(window, one.taken)
      local empty_at = window.spent[#window.spent][1] + window.period
      expire_group_entry(ENTRY_GROUP_RATE, one.queue, one.group, empty_at)
    end
    if one.refused[1] and not one.is_open then throttle(one) end
  end
end
