-- needs: flows
-- One step of a scan over a queue's running jobs, handing back those under a token.

local token, queue, cursor = arguments()

local scan, keys = call('ZSCAN', RUNNING .. ':' .. queue, cursor, 'COUNT', STEP), {}
for i = 1, #scan[2], 2 do append(keys, scan[2][i]) end
for _, bunch in ipairs((load_bunches(keys))) do
  if bunch.token == token then
    for _, row in ipairs(ledger.load(bunch.keys)) do
      if is_held(row, token) then hand_back(row) end
    end
  end
end
conclude()
return reply(scan[1])
