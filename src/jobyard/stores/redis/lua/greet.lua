-- needs: base
-- A connection's first script. It names the commands that this user may not run, since a script
-- that was refused one midway would not be rolled back. If there are none, it makes the namespace.

local commands, version = arguments()

local denied = {}
for command, count in pairs(commands) do
  local words = { command }
  for i = 1, count do words[i + 1] = i == 1 and PREFIX .. 'meta' or '0' end
  if not redis.acl_check_cmd(unpack(words)) then append(denied, command) end
end
if #denied == 0 then call('HSETNX', 'meta', 'version', version) end
return reply(denied, redis.acl_check_cmd('SPUBLISH', PREFIX .. WAKE_CHANNEL, ''))
