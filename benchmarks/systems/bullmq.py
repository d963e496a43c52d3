"""bullmq at a concurrency of 8, removing jobs as they complete."""

from contextlib import asynccontextmanager

from bullmq import Queue, Worker

from benchmarks.probe import URL, hit, run

JOB = {"removeOnComplete": True}


async def noop(job, token):
    hit(job.data["i"])


@asynccontextmanager
async def producer():
    queue = Queue("bench", {"connection": URL})

    def many(ints):
        return queue.addBulk([{"name": "noop", "data": {"i": i}, "opts": JOB} for i in ints])

    yield lambda i: queue.add("noop", {"i": i}, dict(JOB)), many
    await queue.close()


def worker():
    async def main():
        options = {"connection": URL, "concurrency": 8, "autorun": False}
        await Worker("bench", noop, options).run()

    run(main())
