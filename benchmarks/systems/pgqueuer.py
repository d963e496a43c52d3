"""pgqueuer at its best tuning: batches of 500 over a pool of 4. It logs endings, not results."""

from contextlib import asynccontextmanager

import asyncpg
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from benchmarks.probe import URL, hit, run


@asynccontextmanager
async def producer():
    connection = await asyncpg.connect(URL)
    queries = Queries(AsyncpgDriver(connection))
    if not await connection.fetchval("SELECT to_regclass('pgqueuer')"):
        await queries.install()

    def many(ints):
        return queries.enqueue(["noop"] * len(ints), [b"%d" % i for i in ints], [0] * len(ints))

    yield lambda i: queries.enqueue("noop", b"%d" % i), many
    await connection.close()


def worker():
    async def main():
        pool = await asyncpg.create_pool(URL, min_size=4, max_size=4)
        manager = QueueManager(Queries(AsyncpgPoolDriver(pool)))

        @manager.entrypoint("noop")
        async def noop(job):
            hit(int(job.payload))

        await manager.run(batch_size=500)

    run(main())
