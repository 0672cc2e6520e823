"""Taking hidden arguments and secrets out of messages, records and the errors that quote them."""

from msgspec.structs import replace

from aqworker.formats import masking, message
from aqworker.formats.masking import HIDDEN, Secrets
from aqworker.formats.records import REVOKED, Failure, Record, scrub_attempts, scrub_failure


def redact(body: bytes | None, failure: Failure, hidden: bool) -> tuple[bytes | None, Failure]:
    """Return a message and its failure with `<hidden>` in place of every secret.

    A message that cannot be read is hidden whole, since nothing says what is in it.
    """
    if body is None:
        return None, Failure(failure.type, HIDDEN) if hidden else failure
    try:
        envelope = message.decode(body)
        secrets = Secrets(envelope.args, envelope.kwargs, hidden or envelope.hidden)
    except ValueError:
        return HIDDEN.encode(), failure
    (args, kwargs), earlier = secrets.shown, scrub_attempts(envelope.earlier, secrets)
    envelope = replace(envelope, args=args, kwargs=kwargs, earlier=earlier)
    # The later steps of a workflow, ours or another task queue's, have arguments of their own.
    envelope.next = envelope.flows = envelope.foreign = None
    return message.encode(envelope), scrub_failure(failure, secrets)


def redacted(record: Record, hidden: bool = False) -> Record:
    """Return a record as operators may see and search it.

    `hidden` is for a task that hides its arguments, which the record's writer may not have known.
    """
    failure = record.failure
    # A revocation gives the record of a retry another failure, and leaves the rest as it was.
    if is_scrubbed := bool(record.safe_failure and failure and failure != REVOKED):
        failure = record.safe_failure
    if not (hidden or record.hidden or record.hides_arguments):
        return record if failure is record.failure else replace(record, failure=failure)
    shown = replace(record, failure=failure, hides_arguments=True, args_size=0)
    shown.waiting_for = tuple(replace(each, name=HIDDEN) for each in record.waiting_for)
    if record.failure and not (record.hides_arguments and is_scrubbed):
        shown.failure = scrub_failure(record.failure, None)
    if not record.hides_arguments:
        shown.earlier = scrub_attempts(record.earlier, None)
        if record.args:
            shown.args, shown.kwargs = masking.all_hidden(record.args, record.kwargs)
    return shown
