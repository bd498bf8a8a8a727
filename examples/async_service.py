"""An async service: many requests share one producer, and so share its batches."""

import asyncio
import json
from tempfile import TemporaryDirectory

from sdk import AsyncProducer


async def place_order(producer: AsyncProducer, number: int) -> str:
    delivery = await producer.send("orders", {"order": number}, key=f"customer-{number % 7}")
    receipt = await delivery  # answer only once the order is stored
    return f"order {number} is at partition {receipt.partition}, offset {receipt.offset}"


async def main(directory: str) -> None:
    async with AsyncProducer(directory, num_partitions=3, value_serializer=json.dumps) as producer:
        answers = await asyncio.gather(*(place_order(producer, n) for n in range(200)))
    print(*answers[:3], sep="\n")
    print(f"{len(answers)} orders went in {producer.metrics()['batch-total']} batches")


with TemporaryDirectory() as directory:
    asyncio.run(main(directory))
