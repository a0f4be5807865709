"""PgQueuer on asyncpg and uvloop, with enough jobs in hand that no connection waits for one."""

import json
from datetime import timedelta

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from benchmarks import workload
from benchmarks.peers import DATABASE_URL, REAL, TUNED, main, smtp_pool


async def connect() -> Queries:
    return Queries(AsyncpgDriver(await asyncpg.connect(DATABASE_URL)))


async def fill(count: int) -> None:
    queries = await connect()
    await queries.install()
    await queries.enqueue(
        ["send"] * count, [json.dumps(mail).encode() for mail in workload.mails(count, to_render=REAL)], [0] * count
    )


async def work() -> None:
    manager = QueueManager(await connect())

    @manager.entrypoint("send")
    async def send(job: Job) -> None:
        await smtp_pool.send(**json.loads(job.payload))

    batch = 50 if TUNED else 10
    await manager.run(
        batch_size=batch,
        max_concurrent_tasks=4 * batch,
        heartbeat_timeout=timedelta(seconds=4),
        dequeue_timeout=timedelta(seconds=1),
    )


main(lambda count: uvloop.run(fill(count)), lambda: uvloop.run(work()))
