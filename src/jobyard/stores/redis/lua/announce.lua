-- needs: base

local worker, info, lifetime = arguments()

call('HSET', 'workers', worker, cmsgpack.pack({ id = worker, info = info, seen_at = now }))
call('ZADD', 'stale:workers', digits(now + lifetime), worker)
return reply(true)
