-- needs: lines turns throttling
-- Lease ready jobs, as in rules/claiming.py. They go back as columns, with one entry in
-- `shared_fields` for each batch. Only small jobs get their arguments here, up to a bound: see
-- `ScriptClient.run_claim`.

local ungrouped_first, queues, token, lease, slots, prefetch, pool, skip, max_bytes, no_prefetch,
  claim_window, unknown = arguments()

local MOST_ARGS_BYTES = 131072
local bytes_left = max_bytes

local other_pool = ({ [POOL_SERIAL] = POOL_SHARED, [POOL_SHARED] = POOL_SERIAL })[pool]
local skipped, only_for_slots, is_unknown = set_of(skip), set_of(no_prefetch), set_of(unknown)
reading.other_pool = other_pool

local claimed, batches, shared_numbers, turns = {}, {}, {}, {}
local room, is_out_of_bytes, retry_in, refused = slots + prefetch, false, nil, 0
local has_emptied_window, need_slots = false, {}

local function is_ours(row)
  return row.pool ~= other_pool and not skipped[row.task]
end

-- Whether the bytes that are left allow for a job. They do for the first, if any were allowed.
local function spend_bytes(row)
  if max_bytes == 0 then return false end
  is_out_of_bytes = row.args_size > bytes_left and #claimed > 0
  bytes_left = bytes_left - row.args_size
  return not is_out_of_bytes
end

-- Take a queue's jobs until the claim has `last` in all, or meets one that it may not have.
local function take(queue, settings, last, is_limited)
  reading.skipped = is_limited and {} or skipped
  local ungrouped, grouped = ranges_of(queue, not is_limited and other_pool)
  local has_window = claim_window and claim_window.queue == queue
  if has_window then narrow_to(claim_window, ungrouped) end
  local has_grouped, followers = #grouped > 0, {}
  local has_wide_groups = has_grouped and call('EXISTS', 'wide:' .. queue) == 1
  local has_allowances = has_grouped and limits_groups(queue, settings)
  local only_range = not has_grouped and #ungrouped == 1 and ungrouped[1]
  local number = #claimed + 1
  while number <= last do
    local range = only_range
    if not (range and range.rows[range.at]) then
      reading.wanted = last - number + 1 + refused
      range = by_turns(ungrouped, grouped, followers, ungrouped_first[queue])
      if not range then break end
    end
    local seq, row = range.seqs[range.at], range.rows[range.at]
    local group = has_grouped and range.groups[range.at] or nil
    local allowance = has_allowances and group and allowance_of(queue, group, settings)
    if allowance and allowance.left <= 0 then
      if refused == MAX_BATCH then break end
      append(allowance.refused, seq)
      range.at, refused = range.at + 1, refused + 1
    else
      local needs_slot = only_for_slots[row.task] or allowance and is_near_rate(allowance)
      if skipped[row.task] then break end
      if number > slots and (row.no_prefetch or needs_slot) then
        append(need_slots, queue)
        break
      end
      if row.args_size > 0 and not spend_bytes(row) then break end
      if not row.seqs then
        row.seqs, row.groups, row.shared_number = {}, group and {}, #batches
        append(batches, row)
      end
      row.seqs[#row.seqs + 1], range.at = seq, range.at + 1
      if group then row.groups[#row.seqs] = group end
      claimed[number], shared_numbers[number], number = seq, row.shared_number, number + 1
      if needs_slot then row.needs_slot = true end
      if allowance then take_from(allowance, is_unknown[row.task]) end
      if has_grouped then ungrouped_first[queue] = group ~= nil end
      if has_wide_groups and group then
        noted_groups[group_index(queue, group)] = true
        if not allowance or allowance.left > 0 then
          local next_seq, next_row = follower_in(queue, group, is_ours)
          if next_seq then add_follower(followers, next_seq, next_row, group) end
        end
      end
    end
  end
  if has_window then has_emptied_window = not first_of(ungrouped) end
  if has_grouped then append(turns, { queue, ungrouped_first[queue] or false }) end
end

local function serve(queue, settings)
  local concurrency, rate = settings.concurrency, settings.rate
  if not concurrency and not rate then return take(queue, settings, room, false) end
  local before, window = #claimed, rate and load_window(ENTRY_RATE, queue, rate, settings.per)
  local limit = concurrency and concurrency - count_of(queue, RUNNING) or math.huge
  if window then limit = math.min(limit, window.allowance) end
  if limit > 0 then append(need_slots, queue) end
  if limit > 0 and before < slots then
    take(queue, settings, math.min(before + limit, slots), true)
  end
  if not window then return end
  local spent = 0
  for i = before + 1, #claimed do
    if not is_unknown[batches[shared_numbers[i] + 1].task] then spent = spent + 1 end
  end
  if spent > 0 then spend(window, spent) end
  if window.allowance <= 0 then retry_in = math.min(opens_in(window), retry_in or math.huge) end
end

-- Make a batch running. Returns what its jobs have in common.
local function start(row)
  if row.group_slot == SLOT_WAITING then -- It came from a line.
    row.group_slot, row.due_at, row.wake_at = SLOT_HELD, now, nil
  end
  row.state, row.token, row.started_at, row.lease_until = RUNNING, token, now, now + lease
  work.change(row)
  return {
    task = row.task, options = row.options, attempts = row.attempts, priority = row.priority,
    groups = row.groups, notes = row.notes, records = row.records, queue = row.queue,
    has_dependents = (row.parent or row.schedule or row.has_follow_ups or row.holds_cause)
      and 1 or 0,
    no_prefetch = row.no_prefetch or row.needs_slot, args_size = row.args_size,
    due_at = row.due_at, group_limit = row.group_limit,
  }
end

local served = {}
for i, has_ready in ipairs(read_all('ZMSCORE', 'queues:ready', queues)) do
  local queue = queues[i]
  if has_ready and not served[queue] then
    served[queue] = true
    local settings = settings_of(queue)
    if not settings.paused then serve(queue, settings) end
    if #claimed >= room or is_out_of_bytes then break end
  end
end

local shared_fields = {}
for i, row in ipairs(batches) do shared_fields[i] = start(row) end
close_allowances()
work.flush()
-- Moved jobs wake nobody. Two deploys that differ on a task's pool would wake each other for ever.
work.wakes = false
fill_slots()
work.close()

local more = is_out_of_bytes or refused > 0 or (reading.is_cut_short and reading.has_moved) or false
local is_behind_expired = reading.is_cut_short and reading.met_expired
local sweep_in = is_behind_expired and 0 or time_until_first('wake')
local identities = fetch('identities', claimed)
local are_short = claimed[1] and bytes_left == max_bytes
  and call('HSTRLEN', 'args', claimed[1]) * #claimed <= MOST_ARGS_BYTES
local args = are_short and fetch('args', claimed) or {}
return reply(
  claimed, identities, args, shared_numbers, shared_fields, turns, now, retry_in, sweep_in, more,
  has_emptied_window, need_slots)
