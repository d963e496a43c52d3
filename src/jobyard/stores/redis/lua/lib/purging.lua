-- needs: ledger
-- Deleting finished jobs. Members go before their flow, so that a new job that reuses its id
-- inherits none.

local function delete(rows)
  local keys, ids = {}, {}
  for _, row in ipairs(rows) do
    row.deleted = true
    ledger.touch(row)
    extend(keys, row.keys or { row.key })
  end
  for i, head in ipairs(fetch('heads', keys)) do ids[i] = id_in(head) end
  ledger.flush()
  call_with_all('HDEL', 'ids', ids)
  for _, name in ipairs({ 'rows', 'heads', 'args', 'results', 'errors', 'follow_ups' }) do
    if #keys > 0 and call('EXISTS', name) == 1 then call_with_all('HDEL', name, keys) end
  end
end

local function condemn(flow)
  flow.parent, flow.stop, flow.prune_at = nil, REMOVE, now
  ledger.touch(flow)
end

-- Delete those of these jobs that are due for it. Returns the keys of flows left for another step.
local function purge(keys)
  ledger.forget()
  local doomed, flows, allowance = {}, {}, STEP
  for _, bunch in ipairs((load_bunches(keys))) do
    if bunch.prune_at and (bunch.prune_at <= now or bunch.stop == REMOVE) then
      if bunch.kind then extend(flows, ledger.load(bunch.keys)) else append(doomed, bunch) end
    end
  end
  while #flows > 0 and allowance > 0 do
    local flow = table.remove(flows)
    local children = ledger.children(flow, 0, STEP)
    allowance = allowance - 1 - #children
    for _, child in ipairs(children) do
      if child.kind then condemn(child) end
      append(child.kind and flows or doomed, child)
    end
    if #children == STEP then condemn(flow) end
    append(#children == STEP and flows or doomed, flow)
  end
  delete(doomed)
  local left = {}
  for i, flow in ipairs(flows) do left[i] = flow.key end
  return left
end
