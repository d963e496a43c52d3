-- needs: base

return reply(call('HVALS', 'schedules'))
