-- needs: base
-- The queues that have jobs in a state.

return reply(members_of('queues:' .. arguments()))
