-- needs: records

local parent, start, limit = arguments()

return reply(records_of(call('ZRANGE', 'members:' .. parent, digits(start), digits(start + limit - 1))))
