-- needs: unit_of_work
-- How a job's operations begin and end, and how its mailbox is read, as in rules/records.py. Each
-- function changes the job's `summary` in place, and its caller then calls `save_summary`.

local SUMMARY = {
  __index = { count = 0, size = 0, sent = 0, unread = 0, unread_size = 0, logs = 0 },
}

local function summary_of(row)
  return setmetatable(row.records and cjson.decode(row.records) or {}, SUMMARY)
end

local function save_summary(row, summary)
  row.records = cjson.encode(summary)
  work.change(row)
end

local function field_of(kind, name, number)
  return kind .. ':' .. digits(number) .. ':' .. name
end

-- A record is kept as its `created_at` in 16 digits, and then its value.
local function put_record(row, kind, name, number, value)
  call('HSET', 'records:' .. row.seq, field_of(kind, name, number), padded(digits(now)) .. value)
end

local function value_in(stored) return string.sub(stored, INSTANT_DIGITS + 1) end

local function get_record(row, kind, name, number)
  return call('HGET', 'records:' .. row.seq, field_of(kind, name, number))
end

-- No topic holds a NUL, so a topic's members of the mailbox lie together, oldest first.
local function mailbox_member(topic, number)
  return topic .. '\0' .. padded(digits(number))
end

-- Store an operation's record, unless an earlier run has.
local function begin_operation(row, summary, operation)
  if operation.number < summary.count then return end
  put_record(row, RECORD_STEP, operation.name, summary.count, operation.text)
  summary.count, summary.size = summary.count + 1, summary.size + #operation.text
  summary.is_open = operation.waits
  row.attempts, row.rescues, row.expires_at = nil, nil, nil
end

local function end_suspension(summary)
  summary.is_suspended, summary.topic = nil, nil
end

-- Store the ending of the last operation, in place of any that it has.
local function end_operation(row, summary, ending)
  put_record(row, RECORD_ENDING, '', summary.count - 1, ending)
  summary.size, summary.is_open = summary.size + #ending, nil
  row.attempts, row.rescues = nil, nil
  end_suspension(summary)
end

local function keep_log(row, text)
  local summary = summary_of(row)
  put_record(row, RECORD_LOG, '', summary.logs, text)
  if summary.logs >= LOGS_KEPT then
    call('HDEL', 'records:' .. row.seq, field_of(RECORD_LOG, '', summary.logs - LOGS_KEPT))
  end
  summary.logs = summary.logs + 1
  save_summary(row, summary)
end

local function deadline_of(operation)
  return operation.delay and now + operation.delay or operation['until']
end

-- The ending of an operation that need not wait. It takes the signal out of the mailbox.
local function take_ending(row, summary, operation)
  if operation.ending then return operation.ending end
  local topic, deadline, mailbox = operation.topic, deadline_of(operation), 'mailbox:' .. row.seq
  local member = topic and summary.unread > 0
    and call('ZRANGEBYLEX', mailbox, '[' .. topic .. '\0', '(' .. topic .. '\1', 'LIMIT', 0, 1)[1]
  if member then
    local number = tonumber(string.sub(member, -INSTANT_DIGITS))
    local signal = get_record(row, RECORD_SIGNAL, topic, number)
    -- A job that was cancelled and retried comes back to a wait whose deadline may be long past.
    local is_resumed = operation.number < summary.count
    if not (is_resumed and deadline and created_at_in(signal) >= deadline) then
      local value = value_in(signal)
      call('ZREM', mailbox, member)
      call('HDEL', 'records:' .. row.seq, field_of(RECORD_SIGNAL, topic, number))
      summary.unread, summary.unread_size = summary.unread - 1, summary.unread_size - #value
      return value
    end
  end
  return deadline and deadline <= now and '' or nil
end

-- A job's records of these kinds, without their values, each with its field.
local function list_records(seq, kinds)
  local found = {}
  for _, field in ipairs(call('HKEYS', 'records:' .. seq)) do
    local kind, number, name = string.match(field, '^([^:]+):(%d+):(.*)')
    if kinds[kind] then
      append(found, { field = field, kind = kind, name = name, number = tonumber(number) })
    end
  end
  return found
end

-- Drop the operation of this name and the later ones. Returns false if there is none.
local function drop_operations(row, name)
  local records, first = list_records(row.seq, OPERATION_KINDS), nil
  for _, record in ipairs(records) do
    if record.name == name then first = record.number end
  end
  if not first then return false end
  local summary, hash, dropped = summary_of(row), 'records:' .. row.seq, {}
  for _, record in ipairs(records) do
    if record.number >= first then
      append(dropped, record.field)
      summary.size = summary.size - (call('HSTRLEN', hash, record.field) - INSTANT_DIGITS)
    end
  end
  call_with_all('HDEL', hash, dropped)
  summary.count, summary.is_open = first, nil
  save_summary(row, summary)
  return true
end
