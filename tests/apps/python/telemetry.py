"""The SDK's set-up, and the journal from which a test learns what should have been reported."""

import collections
import json
import os

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling

# What the agent has to do with a mark.
REQUIRED = "required"  # report it under the parent that it spells
OPTIONAL = "optional"  # that, or stay silent

# Sizes are multiples of this, which is more than a message's headers take.
PAYLOAD_STEP = 500

# In memory, so that keeping them makes no system calls inside a span.
spans = []
marks = []


class Recorder(SpanProcessor):
    def on_start(self, span, parent_context=None):
        if span.get_span_context().trace_flags.sampled:
            spans.append(span)


class SamplerByName(sampling.Sampler):
    """Lets a root span's name choose its sampling decision."""

    def should_sample(self, parent_context, trace_id, name, kind=None, attributes=None, *_, **__):
        decision = sampling.Decision.RECORD_AND_SAMPLE
        if name.startswith("unsampled"):
            decision = sampling.Decision.DROP
        elif name.startswith("record-only"):
            decision = sampling.Decision.RECORD_ONLY
        return sampling.SamplingResult(decision, attributes)

    def get_description(self):
        return "by name"


def new_provider(service):
    attributes = {
        "service.name": service,
        "service.version": "1.2.3",
        "deployment.environment.name": "staging",
    }
    provider = TracerProvider(sampling.ParentBased(SamplerByName()), Resource.create(attributes))
    provider.add_span_processor(Recorder())
    return provider


# APP_SERVICE is this application's own setting, so the agent sees a name set in code.
tracer = new_provider(os.environ.get("APP_SERVICE", "python-scenarios")).get_tracer("scenarios")
span = tracer.start_as_current_span


def root_name(index):
    """Makes every second trace an unsampled one."""
    return "unsampled request" if index % 2 else "request"


def mark(duty=REQUIRED):
    """Opens a missing file whose path spells the current span.

    A call that belongs to no open, sampled span spells "forbidden".
    """
    current = trace.get_current_span()
    ids = current.get_span_context()
    mark_for(ids, duty if current.is_recording() else "forbidden")


def mark_path(ids, duty):
    """Gives such a path, which the caller has opened once."""
    if not ids.trace_flags.sampled:
        duty = "forbidden"
    path = f"/kernspan-mark/{duty}/{ids.trace_id:032x}/{ids.span_id:016x}"
    marks.append(path)
    return path


def mark_for(ids, duty):
    try:
        os.open(mark_path(ids, duty), os.O_RDONLY)
    except FileNotFoundError:
        pass


def entry(span):
    if isinstance(span, dict):  # a child process has sent it
        return span
    return {
        "trace": f"{span.context.trace_id:032x}",
        "id": f"{span.context.span_id:016x}",
        "name": span.name,
        "start": span.start_time,
        "end": span.end_time,
        "payload": span.attributes.get("payload"),
    }


def write_journal():
    journal = {"spans": [entry(span) for span in spans], "marks": collections.Counter(marks)}
    with open("journal.json", "w") as file:
        file.write(json.dumps(journal))
