-- needs: base
-- A job's row: the fields that rules read and change. It holds nothing that tells one plain job
-- from the next, so a batch of those shares one packed row, and is moved as one: a bunch.

-- A packed row names its fields by their place here, so new ones go at the end.
local FIELDS = {
  'state', 'queue', 'task', 'priority', 'options', 'token', 'started_at', 'lease_until',
  'finished_at', 'prune_at', 'due_at', 'wake_at', 'expires_at', 'delay', 'gate', 'stop', 'careful',
  'attempts', 'rescues', 'notes', 'progress', 'label', 'description', 'group', 'group_limit',
  'unique', 'parent', 'position', 'cause', 'has_follow_ups',
  -- Only in a flow:
  'kind', 'size', 'pending', 'max_failures', 'failures', 'phase', 'cursor', 'holds_cause',
  -- Only in a completed bunch whose jobs all returned one short value. It hides any in `results`:
  'result',
}

local DEFAULTS = {
  priority = 0, delay = 0, stop = 0, attempts = 0, rescues = 0, group_limit = 1, position = 0,
  size = 0, pending = 0, max_failures = 0, failures = 0, phase = STARTING, cursor = 0,
}
local ROW = { __index = DEFAULTS }
local FINAL = { [COMPLETED] = true, [FAILED] = true, [CANCELLED] = true }
local INSTANT_DIGITS = 16

local field_numbers

local function pack_row(row)
  if not field_numbers then
    field_numbers = {}
    for number = 1, #FIELDS do field_numbers[FIELDS[number]] = number end
  end
  local numbered = {}
  for name, value in pairs(row) do
    local number = field_numbers[name]
    if number and value ~= DEFAULTS[name] then numbered[number] = value end
  end
  return cmsgpack.pack(numbered)
end

local function unpack_row(packed)
  local row = { packed = packed }
  for number, value in pairs(cmsgpack.unpack(packed)) do row[FIELDS[number]] = value end
  return setmetatable(row, ROW)
end

local function padded(number_text)
  return string.rep('0', INSTANT_DIGITS - #number_text) .. number_text
end

local function id_in(head) return string.sub(head, INSTANT_DIGITS + 1) end
local function created_at_in(head) return tonumber(string.sub(head, 1, INSTANT_DIGITS)) end

-- Give new jobs their keys, and store the parts of them that never change.
local function register(ids, args)
  local before = call('HINCRBY', 'meta', 'last_key', #ids) - #ids
  local created_at = padded(digits(now))
  local keys, by_id, heads, bodies = {}, {}, {}, {}
  for i = 1, #ids do
    local key, field, value = string.format('%d', before + i), 2 * i - 1, 2 * i
    keys[i] = key
    by_id[field], by_id[value] = ids[i], key
    heads[field], heads[value] = key, created_at .. ids[i]
    bodies[field], bodies[value] = key, args[i]
  end
  call_with_all('HSET', 'ids', by_id)
  call_with_all('HSET', 'heads', heads)
  call_with_all('HSET', 'args', bodies)
  return keys
end

-- A row for each set of these jobs whose rows are the same, with their `keys`. Then the missing.
local function load_bunches(keys)
  local bunches, by_packed, missing = {}, {}, {}
  local packed = fetch('rows', keys)
  for i = 1, #keys do
    local alike = by_packed[packed[i]]
    if alike then
      alike[#alike + 1] = keys[i]
    elseif packed[i] then
      local bunch = unpack_row(packed[i])
      bunch.keys = { keys[i] }
      by_packed[packed[i]] = bunch.keys
      append(bunches, bunch)
    else
      append(missing, keys[i])
    end
  end
  return bunches, missing
end

local function set_result(row, result)
  row.result = nil
  if result then call('HSET', 'results', row.key, result) else call('HDEL', 'results', row.key) end
end

local function is_held(row, token)
  return row and row.state == RUNNING and row.token == token
end
