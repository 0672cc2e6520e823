"""The counts that AMQP cannot give, read from inside the tests' own RabbitMQ servers."""

import asyncio
import dataclasses
import re

from aqworker import BrokerUnavailable
from aqworker.config.names import slug
from tests.support.servers import RabbitServer

# `rabbitmqctl list_queues` shows figures that are up to five seconds old, so ask each queue.
# Messages move down the rungs and then into a lane. Read in that order, none is missed.
_COUNT = """
Queues = [
    {re:run(Name, "^delay-..$", [{capture, none}]) == match, Name, amqqueue:get_pid(Queue)}
    || Queue <- rabbit_amqqueue:list(),
       {resource, _, _, <<"NAMESPACE.", Name/binary>>} <- [amqqueue:get_name(Queue)],
       amqqueue:get_type(Queue) == rabbit_quorum_queue
],
Count = fun(Name, Leader) ->
    case catch ra:leader_query(Leader, fun rabbit_fifo:overview/1) of
        {ok, {_, Counts}, _} ->
            #{num_messages := All, num_ready_messages := Ready, num_checked_out := Held} = Counts,
            {binary_to_list(Name), All, Ready, Held};
        _ -> unsettled
    end
end,
[
    Count(Name, Leader)
    || {_, Name, {_, Node} = Leader} <- lists:reverse(lists:sort(Queues)), Node == node()
].
"""
_ROW = re.compile(r'\{"([^"]+)", (\d+), (\d+), (\d+)\}')


async def census(namespace, queue):
    """Count a queue's messages. All queues share the rungs, so `delayed` covers the namespace."""
    servers = [server for server in RabbitServer.started if server.process]
    assert servers, "only a RabbitMQ that this process has started can be counted"
    counts = {"ready": 0, "unacked": 0, "delayed": 0}
    for server in servers:
        rows, question = "unsettled", _COUNT.replace("NAMESPACE", namespace)
        while "unsettled" in rows:  # a queue is being declared or deleted
            rows = await asyncio.to_thread(server.evaluate, question)
        for name, total, ready, unacked in _ROW.findall(rows):
            owner, _, track = name.rpartition(".")
            if not owner and track.startswith("delay-"):
                counts["delayed"] += int(total)
            elif owner == slug(queue) and track not in ("dead", "purges"):
                counts["ready"] += int(ready)
                counts["unacked"] += int(unacked)
    return counts


async def true_stats(app, queue="default"):
    """Return a queue's stats, with a number for each count that RabbitMQ does not tell."""
    stats = (await app.queues.stats(queue))[queue]
    if stats.unacked is not None:
        return stats
    counts = await census(app.conf.namespace, queue)
    if (store := app.backend().store).keeps_records:
        try:
            keyed = await store.waitlists.count(queue)
            for name, count in zip(("ready", "unacked", "delayed"), keyed, strict=True):
                counts[name] += count
        except BrokerUnavailable:
            counts["delayed"] = None
    return dataclasses.replace(stats, **counts)
