-- needs: identities
-- A job's row: the fields of a `StoredJob` that rules read and change. It holds nothing that tells
-- one ordinary job from the next. So jobs that were added together share one packed row, and they
-- are moved as one. Such a row, with the `seqs` of its jobs, is a batch. Jobs of different groups
-- may share a batch, which then has the `groups` of its jobs too.

-- A packed row names each field by its place in `ROW_FIELDS`, which is in rows.py. One of the
-- `ATTRIBUTES` that is not listed is kept under its own name. A job's group is stored in front of
-- its packed row, between two NULs.

local DEFAULTS = {
  priority = 0, delay = 0, attempts = 0, rescues = 0, group_limit = 1, position = 0,
  size = 0, pending = 0, max_failures = 0, failures = 0, phase = STARTING, next_member = 0,
  pool = POOL_UNKNOWN, args_size = 0,
}
local ROW = { __index = DEFAULTS }
local FINAL = { [COMPLETED] = true, [FAILED] = true, [CANCELLED] = true }

local field_numbers

local function pack_row(row)
  if not field_numbers then
    field_numbers = {}
    for number = 1, #ROW_FIELDS do field_numbers[ROW_FIELDS[number]] = number end
  end
  local numbered = {}
  for name, value in pairs(row) do
    local number = field_numbers[name] or ATTRIBUTES[name] and name
    if number and value ~= DEFAULTS[name] and name ~= 'group' then numbered[number] = value end
  end
  return cmsgpack.pack(numbered)
end

local function with_group(packed, group)
  return group and '\0' .. group .. '\0' .. packed or packed
end

-- The packed row and the group of what `with_group` gave.
local function split_group(stored)
  if string.byte(stored) ~= 0 then return stored, nil end
  local last = string.find(stored, '\0', 2, true)
  return string.sub(stored, last + 1), string.sub(stored, 2, last - 1)
end

local function unpack_row(stored)
  local packed, group = split_group(stored)
  local row = { packed = packed, group = group }
  for number, value in pairs(cmsgpack.unpack(packed)) do
    row[ROW_FIELDS[number] or number] = value
  end
  return setmetatable(row, ROW)
end

local function add_to_batch(row, seq, group)
  if not row.seqs then row.seqs, row.groups = {}, group and {} end
  local place = #row.seqs + 1
  row.seqs[place] = seq
  if group then row.groups[place] = group end
end

-- A `NewJob` holds its template under this other name.
local function template_of(job) return job.profile end

-- The row of a new job, which has yet to be started.
local function row_of(template)
  local row = setmetatable({}, ROW)
  for name, value in pairs(template) do
    if COPIED_FIELDS[name] then row[name] = value end
  end
  return row
end

local function args_size_of(length)
  return length - length % ARGS_BLOCK
end

local function set_result(row, result)
  row.result = nil
  if result then call('HSET', 'results', row.seq, result) else call('HDEL', 'results', row.seq) end
end

local function is_held(row, token)
  return row and row.state == RUNNING and row.token == token
end

local function lease_status(row, token)
  if not is_held(row, token) then return LEASE_LOST end
  return row.stop_request and LEASE_CANCELLED or LEASE_HELD
end
