-- It is only a hint, so a user who may not publish still gets the work done. Some hosts disable the
-- sharded commands.
local function wake_workers()
  if type(redis.pcall('SPUBLISH', KEYS[1] .. WAKE_CHANNEL, '')) == 'table' then
    redis.pcall('PUBLISH', KEYS[1] .. WAKE_CHANNEL, '')
  end
end
