"""Procrastinate on uvloop, with enough jobs in hand that no connection waits for one."""

import uvloop
from procrastinate import App, PsycopgConnector

from benchmarks import workload
from benchmarks.peers import DATABASE_URL, REAL, main, smtp_pool

app = App(connector=PsycopgConnector(conninfo=DATABASE_URL, min_size=workload.CONNECTIONS))
send = app.task(name="send")(smtp_pool.send)


async def fill(count: int) -> None:
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await send.batch_defer_async(*workload.mails(count, to_render=REAL))


async def work() -> None:
    async with app.open_async():
        # A killed worker's jobs come back only if the application asks. No other worker is alive here.
        for job in await app.job_manager.get_stalled_jobs(seconds_since_heartbeat=0):
            await app.job_manager.retry_job(job)
        await app.run_worker_async(concurrency=2 * workload.CONNECTIONS)


main(lambda count: uvloop.run(fill(count)), lambda: uvloop.run(work()))
