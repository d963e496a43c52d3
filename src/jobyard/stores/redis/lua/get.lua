-- needs: records

local keys = {}
for _, key in ipairs(fetch('ids', (arguments()))) do
  if key then append(keys, key) end
end
return reply(records_of(keys))
