"""Logging from a child process, so that it works as it does in the worker.

Filters and formatters need the live record and the task's context, which only the child has. But a
file needs a single writer, and some handlers exist only in the worker. So the work is shared:

| The handler is                                    | The child         | The worker          |
|---------------------------------------------------|-------------------|---------------------|
| in both processes, and feeds a stream or a queue  | filters, formats  | writes that text    |
| in both, and of another kind, such as a reporter  | runs it           |                     |
| only in the child, because a task added it        | runs it           |                     |
| only in the worker                                | copies the record | runs it on the copy |

A filter that only the worker's logger has may be there to remove a secret. So for such a logger,
the worker runs all its filters and handlers on the copy.

`matching` says what the two have in common. `sender` is the child's side, and `receiver` is the
worker's.
"""
