-- needs: unit_of_work
-- How a claim reads ready jobs. A range is those of one queue and one pool, either all grouped or
-- all ungrouped. It is read a page at a time, and its next job is `seqs[at]`, with `rows[at]` and
-- `groups[at]`.
--
-- A claim writes no index until it has chosen all its jobs, so their ranks stay as they are.

-- `skipped` has the tasks to pass over, whose jobs move to `other_pool`. `wanted` is how many more
-- jobs the claim would take of the queue that it is serving. The counts are of all ranges, and
-- after `MAX_BATCH` have been passed over, a range ends with any page that has another.
local reading = { skipped = {}, wanted = 0, read = 0, passed = 0 }

local rows_read = {}

local function is_expired(row)
  return row.expires_at and row.expires_at <= now
end

local function seqs_by_rank(index, first, count, are_padded)
  local members = call('ZRANGE', index, first, first + count - 1)
  for i = 1, are_padded and #members or 0 do members[i] = seq_of_member(members[i]) end
  return members
end

local function ranges_in(lanes, prefix, unread_pool, are_grouped)
  local ranges, by_pool = {}, {}
  for _, lane in ipairs(lanes) do
    local priority, pool = priority_and_pool(lane)
    if priority and pool ~= unread_pool then
      if not by_pool[pool] then
        by_pool[pool] = {
          lanes = {}, is_grouped = are_grouped, seqs = {}, rows = {}, at = 1,
          rank = 0, read = 0, passed = 0,
        }
        append(ranges, by_pool[pool])
      end
      append(by_pool[pool].lanes, { index = prefix .. lane, priority = priority })
    end
  end
  for _, range in ipairs(ranges) do -- The last lane is read first.
    table.sort(range.lanes, function(a, b) return a.priority < b.priority end)
  end
  return ranges
end

-- A queue's ungrouped ranges, and its grouped ones.
local function ranges_of(queue, unread_pool)
  local lanes, turns = members_of('lanes:' .. queue), {}
  for _, lane in ipairs(lanes) do
    if lane == GROUPED_LANE then turns = members_of('turns:' .. queue) end
  end
  return ranges_in(lanes, 'ready:' .. queue .. ':', unread_pool, false),
    ranges_in(turns, 'turn:' .. queue .. ':', unread_pool, true)
end

-- Leave in ungrouped ranges only the jobs of a `ClaimWindow`: those of its tasks, up to `end_rank`.
local function narrow_to(window, ranges)
  local is_wanted = {}
  for _, task in ipairs(window.tasks) do is_wanted[task] = not reading.skipped[task] end
  for _, range in ipairs(ranges) do
    local lanes = range.lanes
    range.lanes, range.is_wanted = {}, is_wanted
    for _, lane in ipairs(lanes) do
      if lane.priority == window.priority then
        range.rank = call('ZCOUNT', lane.index, '-inf', digits(window.after))
        range.end_rank = call('ZCOUNT', lane.index, '-inf', digits(window['until']))
        if range.rank < range.end_rank then range.lanes = { lane } end
      end
    end
  end
end

-- Pages double, and the jobs that are not wanted stay as they are.
local function read_window_page(range)
  local size = math.min(range.end_rank - range.rank, math.max(1, reading.wanted) + range.read)
  local seqs = seqs_by_rank(range.lanes[1].index, range.rank, size)
  range.seqs, range.rows, range.groups, range.at = {}, {}, {}, 1
  for i, row in ipairs((shared_rows(seqs, rows_read))) do
    if range.is_wanted[row.task] and not is_expired(row) then
      append(range.seqs, seqs[i])
      append(range.rows, row)
    end
  end
  range.read, range.rank = range.read + size, range.rank + size
  if range.rank == range.end_rank then range.lanes = {} end
end

-- Pages double while jobs are being passed over. Once a claim has read much, they start small, so
-- that many queues which give nothing cost little.
local function page_size(range)
  local size = reading.wanted
  if reading.read >= MAX_BATCH then size = math.min(size, range.read + 1) end
  return size + math.max(0, math.min(range.passed, MAX_BATCH - reading.passed))
end

local function pass_over(seq, row, group)
  if is_expired(row) then
    reading.met_expired = true
  elseif reading.other_pool then
    row.pool, reading.has_moved = reading.other_pool, true
    add_to_batch(row, seq, group)
    work.change(row)
  end
end

local function read_page(range)
  local size, skipped = page_size(range), reading.skipped
  local seqs = seqs_by_rank(range.lanes[#range.lanes].index, range.rank, size, range.is_grouped)
  local rows, groups = shared_rows(seqs, rows_read)
  local count, kept, last_kept = #seqs, 0, nil
  for i = 1, count do
    local row = rows[i]
    if row ~= last_kept and (is_expired(row) or skipped[row.task]) then
      pass_over(seqs[i], row, groups[i])
    else
      kept, last_kept = kept + 1, row
      if kept < i then seqs[kept], rows[kept], groups[kept] = seqs[i], row, groups[i] end
    end
  end
  for i = kept + 1, count do seqs[i], rows[i] = nil, nil end
  range.seqs, range.rows, range.groups, range.at = seqs, rows, groups, 1
  range.read, reading.read = range.read + count, reading.read + count
  range.passed, reading.passed = range.passed + count - kept, reading.passed + count - kept
  range.rank = range.rank + count
  if count < size then range.lanes[#range.lanes], range.rank = nil, 0 end
  if kept < count and reading.passed >= MAX_BATCH and range.lanes[1] then
    range.lanes, reading.is_cut_short = {}, true
  end
end

local function goes_before(range, other)
  local row, other_row = range.rows[range.at], other.rows[other.at]
  if row.priority ~= other_row.priority then return row.priority > other_row.priority end
  if row.group and row.due_at ~= other_row.due_at then return row.due_at < other_row.due_at end
  return tonumber(range.seqs[range.at]) < tonumber(other.seqs[other.at])
end

-- The range whose job is next, as if the jobs of several pools were of one.
local function first_of(ranges)
  local first
  for i = 1, #ranges do
    local range = ranges[i]
    local read = range.is_wanted and read_window_page or read_page
    while not range.rows[range.at] and range.lanes[1] do read(range) end
    if range.rows[range.at] and (not first or goes_before(range, first)) then first = range end
  end
  return first
end
