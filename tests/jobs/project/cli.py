"""A user's program, in a project whose modules are named like vramq's."""

import asyncio

import scheduler
import vramq


async def asynchronously():
    client = vramq.AsyncClient()
    call = await client.call(scheduler.times, [5], gpus=0)
    job = await client.submit(["true"], gpus=0, begin="2999-01-31T18:00Z")
    try:
        await job.wait(0.1)
    except TimeoutError:
        return await call.result(60), "timed out"


client = vramq.Client()
print(
    client.call("math:sqrt", [9], gpus=0).result(60),
    client.call(scheduler.whose, gpus=0).result(60),
    client.call(scheduler.times, [5], gpus=0).result(60),
    *asyncio.run(asynchronously()),
)
