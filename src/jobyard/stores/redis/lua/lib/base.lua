-- needs: wake_ups
-- What every script starts with. Names in capitals that no file defines come from scripts.py.
--
-- Lua 5.1 prints numbers with 14 digits, so a number becomes text only through `digits`.

local PREFIX = KEYS[1]
local CHUNK = 4000 -- It is even, to keep pairs whole, and within what `unpack` can return.

local function digits(number)
  return string.format('%d', number)
end

local clock = redis.call('TIME')
local now = clock[1] * SECOND + clock[2]

local function arguments()
  return unpack(cmsgpack.unpack(ARGV[1]), 1, 12)
end

-- A MessagePack array which, unlike a table, may hold nil.
local function reply(...)
  return string.char(0x90 + select('#', ...)) .. cmsgpack.pack(...)
end

local function call(command, name, ...)
  return redis.call(command, PREFIX .. name, ...)
end

local function call_with_all(command, name, values)
  local count = #values
  for first = 1, count, CHUNK do
    local last = first + CHUNK - 1
    redis.call(command, PREFIX .. name, unpack(values, first, last < count and last or count))
  end
end

-- A command's answer for each of these fields or members, with false for each that is missing.
local function read_all(command, name, fields)
  local values = {}
  for first = 1, #fields, CHUNK do
    local last = math.min(#fields, first + CHUNK - 1)
    local part = redis.call(command, PREFIX .. name, unpack(fields, first, last))
    if first == 1 then
      values = part
    else
      for i = 1, #part do values[first + i - 1] = part[i] end
    end
  end
  return values
end

local function fetch(hash, fields)
  return read_all('HMGET', hash, fields)
end

local function append(list, value)
  list[#list + 1] = value
end

local function set_of(names)
  local set = {}
  for _, name in ipairs(names) do set[name] = true end
  return set
end

-- The table under this name, made if there is none yet.
local function table_at(tables, name)
  tables[name] = tables[name] or {}
  return tables[name]
end

local function members_of(name)
  return call('ZRANGE', name, 0, -1)
end

-- The first members of an index of instants whose time has come.
local function due_in(name, limit)
  return call('ZRANGEBYSCORE', name, '-inf', digits(now), 'LIMIT', 0, limit)
end

local function time_until_first(name)
  local instant = call('ZRANGE', name, 0, 0, 'WITHSCORES')[2]
  return instant and math.max(0, instant - now)
end

local function entry(kind, name)
  return call('HGET', 'entries:' .. kind, name)
end

local retention = { completed = ARGV[2], failed = ARGV[3] }

local function keep_completed() return tonumber(retention.completed) end
local function keep_failed() return tonumber(retention.failed) end

-- Keep jobs as long as the workers do. The caller may not even have the app.
local function use_declared_retention()
  local stored = entry(ENTRY_DECLARED, DECLARED_RETENTION)
  if stored then retention = cjson.decode(stored) end
end
