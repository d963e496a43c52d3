-- needs: ranges groups
-- How one claim takes many jobs of a group whose limit is above 1, as in rules/lines.py.

local lines = {}

local function line_of(index)
  if not lines[index] then
    local holders = holders_of(index)
    lines[index] = {
      index = index, holders = holders, rows = {}, at = 1, rank = holders, read = 0,
      ready_holders = holders == 1 and 1 or ready_holders_of(index),
    }
  end
  return lines[index]
end

-- Pages double, so that a claim reads at most about twice what it takes of a line.
local function head_of(line)
  if not line.rows[line.at] then
    line.seqs = seqs_by_rank(line.index, line.rank + line.read, line.read + 1, true)
    line.rows, line.at, line.read = shared_rows(line.seqs, rows_read), 1, line.read + #line.seqs
  end
  return line.rows[line.at]
end

-- The seq and the row of the job that a start in this group makes ready, if the claim may have it.
-- Any other is left to `fill_slots`.
local function follower_in(queue, group, is_ours)
  local line = line_of(group_index(queue, group))
  line.ready_holders = line.ready_holders - 1
  local head = line.ready_holders == 0 and head_of(line)
  if not head or is_expired(head) or not is_ours(head) or not has_slot(head, line.holders) then
    return nil
  end
  line.holders, line.ready_holders, line.at = line.holders + 1, 1, line.at + 1
  return line.seqs[line.at - 1], head
end
