-- needs: ranges
-- The order in which one queue's ready jobs start, as in rules/turns.py.

-- Jobs that become ready during a claim wait in `followers`, which has a range for each priority.
local function add_follower(followers, seq, row, group)
  local range = followers[row.priority] or { seqs = {}, rows = {}, groups = {}, at = 1 }
  followers[row.priority] = range
  append(range.seqs, seq)
  append(range.rows, row)
  append(range.groups, group)
end

local function priority_of(range)
  local row = range and range.rows[range.at]
  return row and row.priority or -math.huge
end

-- The range whose job is next: higher priority first, and within one the two sorts by turns.
local function by_turns(ungrouped_ranges, grouped_ranges, followers, ungrouped_first)
  local ungrouped, grouped = first_of(ungrouped_ranges), first_of(grouped_ranges)
  for _, range in pairs(followers) do
    if priority_of(range) > priority_of(grouped) then grouped = range end
  end
  if not (ungrouped and grouped) then return ungrouped or grouped end
  local lead = priority_of(ungrouped) - priority_of(grouped)
  return (lead > 0 or lead == 0 and ungrouped_first) and ungrouped or grouped
end
