"""Ping a cluster, ask one node a question, and print each node's totals.

python examples/admin.py pyamqp://guest@localhost//
"""

import asyncio
import sys

from aqworker import App


async def main(broker: str) -> None:
    # It needs neither the workers' tasks nor their app's name.
    async with App("admin", broker=broker) as app:
        replies = await app.control.ping(timeout=5)
        nodes = [node for reply in replies for node in reply]
        if not nodes:
            sys.exit("no worker is online")
        print("online:", ", ".join(nodes))
        if replies.missing:
            print("silent:", ", ".join(replies.missing))

        one_node = app.control.inspect(destination=nodes[0], timeout=5)
        for node, queues in (await one_node.active_queues()).items():
            print(node, "consumes:", ", ".join(queue["name"] for queue in queues))

        for node, stats in (await app.control.inspect(timeout=5).stats()).items():
            totals = [f"{task} x{count}" for task, count in stats["total"].items()]
            print(node, "has started:", ", ".join(totals) or "nothing")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else "pyamqp://guest@localhost//"))
