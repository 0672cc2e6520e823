"""Tasks whose processes append each span to the file in $SPANS."""

import json
import os
import time

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

from aqworker import App, Retry, current_job
from tests.support.sample import note

app = App("traced", tracing=True)
tracer = trace.get_tracer("traced")


class ToFile(SpanExporter):
    def export(self, spans):
        for span in spans:
            note(os.environ["SPANS"], json.dumps(json.loads(span.to_json())))


provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(ToFile()))
trace.set_tracer_provider(provider)


@app.task(name="fetch", retry=Retry(2, backoff=0))
async def fetch() -> int:
    return 1 // (current_job().attempt - 1)


@app.task(name="crunch")
def crunch(number: int) -> str:
    with tracer.start_as_current_span("inner"):
        return overrun.enqueue_sync().id


@app.task(name="overrun", time_limit=0.2)
def overrun() -> None:
    time.sleep(60)


@app.task(name="child")
async def child() -> None: ...


@app.task(name="parent")
async def parent() -> None:
    await current_job().run("child", child.options(countdown=0.3).call())


@app.batch_task(name="record", size=2, wait="1m")
def record(numbers: list[int]) -> None: ...
