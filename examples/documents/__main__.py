"""python -m documents [PORT]: the web app, and a worker that you are welcome to kill."""

import asyncio
import signal
import socket
import sys

import uvicorn

from documents.web import api

WORKER = [sys.executable, "-m", "aqworker", "-A", "documents.tasks", "run", "--loglevel", "info"]


class Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """An event stream can last for days, so drop it. Its browser will reconnect."""
        for connection in self.server_state.connections:
            connection.transport.close()
        await super().shutdown(sockets)


async def keep_a_worker() -> int:
    """Replace the worker whenever it is killed. If it ends otherwise, return its exit status."""
    while True:
        worker = await asyncio.create_subprocess_exec(*WORKER, start_new_session=True)
        print(f"To crash the worker: kill -9 {worker.pid}", flush=True)
        try:
            status = await worker.wait()
        except asyncio.CancelledError:
            worker.terminate()
            await worker.wait()
            raise
        if status != -signal.SIGKILL:
            return status


async def main(port: int) -> int:
    server = Server(uvicorn.Config(api, port=port, timeout_graceful_shutdown=5))

    def stop(*_: object) -> None:
        server.should_exit = True

    # By default these would end the process at once, and leave the worker behind.
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, stop)
    supervisor = asyncio.create_task(keep_a_worker())
    supervisor.add_done_callback(stop)
    await server.serve()
    return supervisor.result() if supervisor.done() else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 8000)))
