"""Tasks under Sentry's and OpenTelemetry's instrumentation, both reporting to the journal."""

import sentry_sdk
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from pydantic import BaseModel
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

from celery_unique import UniqueTask
from tests.support.app import make_app, record, recorded_run, wait_at

app = make_app()


class SentryToJournal(Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            errors = [value["type"] for value in event.get("exception", {}).get("values", [])]
            record("sentry", errors=errors, trace=event["contexts"]["trace"]["trace_id"])


class SpansToJournal(SpanProcessor):
    def on_end(self, span):
        record(
            "span",
            name=span.name,
            task_id=span.attributes.get("messaging.message.id"),
            trace=span.context.trace_id,
            failed=not span.status.is_ok,
        )


def instrument():
    """Called in processes of their own, since neither library can be taken out again."""
    sentry_sdk.init(
        dsn="http://key@sentry.invalid/1",
        transport=SentryToJournal,
        integrations=[CeleryIntegration()],
        auto_enabling_integrations=False,
        traces_sample_rate=1.0,
    )
    provider = TracerProvider()
    provider.add_span_processor(SpansToJournal())
    trace.set_tracer_provider(provider)
    CeleryInstrumentor().instrument()


def traces():
    sentry = sentry_sdk.get_traceparent().split("-")[0]
    return {"sentry": sentry, "otel": trace.get_current_span().get_span_context().trace_id}


@app.task(base=UniqueTask, name="sync")
def sync(item):
    with recorded_run(**traces()):
        wait_at(item)


@app.task(
    base=UniqueTask, name="fail", autoretry_for=[LookupError], max_retries=1, default_retry_delay=0
)
def fail(item):
    with recorded_run(**traces()):
        raise LookupError(item)


class Order(BaseModel):
    reference: str
    quantity: int = 1


@app.task(base=UniqueTask, name="ship", pydantic=True)
def ship(order: Order) -> Order:
    with recorded_run():
        wait_at(order.reference)
        return order


@app.task(base=UniqueTask, name="invoice", pydantic=True, unique_id="order")
def invoice(order: Order, note: str = "") -> Order:
    with recorded_run():
        wait_at(order.reference)
        return order
