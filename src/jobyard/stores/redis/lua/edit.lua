-- needs: ledger
-- Replace a job's label, description or result. Each change is a name and a value or nil.

local id, changes = arguments()

local row = ledger.by_id(id)
if not row then return reply(false) end
for _, change in ipairs(changes) do
  local name, value = change[1], change[2]
  if name ~= 'result' then
    row[name] = value
  elseif value then
    call('HSET', 'results', row.key, value)
  else
    call('HDEL', 'results', row.key)
  end
end
ledger.touch(row)
ledger.close()
return reply(true)
