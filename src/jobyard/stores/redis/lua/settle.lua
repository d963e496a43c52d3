-- needs: flows queues group_entries
-- Apply outcomes. `completions` holds, by token, the results of jobs that have no
-- dependents; those end in batches. Returns the refused among them, and among the `outcomes`.

local completions, outcomes = arguments()

local left_queues, refused_completions, refused_outcomes = {}, {}, {}

-- `results` has one for each seq, or else one that they share.
local function complete(token, seqs, results)
  local shared = type(results) == 'string' and results or nil
  local batches, stale = load_batches(seqs)
  for _, batch in ipairs(batches) do
    if is_held(batch, token) then
      left_queues[batch.queue], batch.notes, batch.result = true, nil, shared
      finish(batch, COMPLETED)
    else
      extend(stale, batch.seqs)
    end
  end
  local is_stale, values, size = {}, {}, 0
  for _, seq in ipairs(stale) do
    is_stale[seq] = true
    append(refused_completions, { tonumber(seq), token })
  end
  if shared then return end
  for i = 1, #seqs do
    if not is_stale[seqs[i]] then
      values[size + 1], values[size + 2] = seqs[i], results[i]
      size = size + 2
    end
  end
  call_with_all('HSET', 'results', values)
end

local function await_child(row, kind, tree)
  tree[1].position = row.size
  row.state, row.kind, row.pending = BLOCKED, kind, 1
  row.next_member, row.size = row.size, row.size + 1
  work.change(row)
  insert(tree)
end

local function become_parent(row, children)
  note_group(row)
  row.group_slot, row.expires_at = nil, nil
  await_child(row, PARENT, children)
end

-- Suspend a job in an operation. It keeps its group's slot.
local function wait(row, outcome, operation)
  local summary = summary_of(row)
  local ending = take_ending(row, summary, operation)
  begin_operation(row, summary, operation)
  row.notes = outcome.notes
  if ending then
    end_operation(row, summary, ending)
    resume(row)
  elseif outcome.children then
    await_child(row, CALLER, outcome.children)
  else
    summary.is_suspended, summary.topic = true, operation.topic
    row.state, row.wake_at = outcome.state, deadline_of(operation)
    row.due_at = row.wake_at or row.due_at
  end
  save_summary(row, summary)
end

local function reroute(row, queue, priority)
  note_group(row)
  row.queue, row.priority, row.token, row.started_at, row.delay = queue, priority, nil, nil, nil
  start(row)
end

local function settle(row, outcome)
  local state = outcome.state
  left_queues[row.queue] = true
  if outcome.log then keep_log(row, outcome.log) end
  if (outcome.hold or 0) > 0 and row.group then hold_group(row, outcome.hold) end
  if outcome.route and not row.stop_request then return reroute(row, unpack(outcome.route)) end
  if state == READY and not row.stop_request then return hand_back(row) end
  if outcome.operation and not row.stop_request then return wait(row, outcome, outcome.operation) end
  if outcome.spent then row.attempts = row.attempts + 1 end
  if outcome.error then append_error(row, outcome.error) end
  if state ~= READY then row.notes = not outcome.operation and outcome.notes or nil end
  if FINAL[state] then
    set_result(row, outcome.result)
    finish(row, state, outcome.on_failure)
  elseif row.stop_request then
    finish(row, CANCELLED)
  elseif state == SCHEDULED then
    postpone(row, outcome.delay or 0)
  else
    become_parent(row, outcome.children)
  end
end

for token, columns in pairs(completions) do complete(token, columns[1], columns[2]) end
work.flush()

work.allow_for(#outcomes)
local seqs = {}
for i, outcome in ipairs(outcomes) do seqs[i] = outcome.seq end
for i, row in ipairs(work.load(seqs)) do
  if is_held(row, outcomes[i].token) then
    settle(row, outcomes[i])
  else
    append(refused_outcomes, i - 1)
  end
end

for queue in pairs(left_queues) do
  work.wakes = work.wakes or settings_of(queue).concurrency ~= nil
end
conclude()
return reply(refused_completions, refused_outcomes)
