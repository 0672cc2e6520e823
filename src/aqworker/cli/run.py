"""`aqworker run`: its options. serving.py runs the worker that they describe."""

import functools
from typing import Annotated

import typer

from aqworker.cli import mistakes
from aqworker.cli.app_source import AppSource, import_user_module
from aqworker.cli.options import LogLevel, split_names
from aqworker.cli.output import warn
from aqworker.errors import AqworkerError, ImproperlyConfigured
from aqworker.runtime import green

_tasks = functools.partial(typer.Option, rich_help_panel="Queues and tasks")
_pool = functools.partial(typer.Option, rich_help_panel="Pool")
_node = functools.partial(typer.Option, rich_help_panel="Node")

Names = list[str] | None
Text = str | None
Count = int | None


def run(
    source: AppSource,
    queues: Annotated[
        Names, _tasks("-Q", "--queues", metavar="A,B", help="The queues. Default: the app's.")
    ] = None,
    exclude: Annotated[
        Names, _tasks("-X", "--exclude-queues", metavar="A,B", help="Queues to leave out.")
    ] = None,
    include: Annotated[
        Names, _tasks("-I", "--include", metavar="A,B", help="Further task modules.")
    ] = None,
    celery: Annotated[
        Text,
        _tasks(metavar="APP", help="Also serve this Celery app. -Q and -X name its queues too."),
    ] = None,
    soft_time_limit: Annotated[
        Text, _tasks(metavar="TIME", help="Raise SoftTimeLimitExceeded in a task after this long.")
    ] = None,
    time_limit: Annotated[
        Text, _tasks(metavar="TIME", help="Stop a task after this long, such as 30 or 5min.")
    ] = None,
    concurrency: Annotated[
        Count,
        _pool("-c", "--concurrency", metavar="N", help="Pool size; also caps coroutines."),
    ] = None,
    coroutines: Annotated[
        Count, _pool(metavar="N", help="Coroutines at once. Default: -c, or else 100.")
    ] = None,
    loop: Annotated[
        Text, _pool(metavar="NAME", help="The event loop: uvloop (the default) or asyncio.")
    ] = None,
    pool: Annotated[
        Text,
        _pool("-P", "--pool", metavar="NAME", help="processes, threads, solo or module:Class."),
    ] = None,
    autoscale: Annotated[
        Text, _pool(metavar="MAX,MIN", help="Let the pool's size follow the work.")
    ] = None,
    prefetch_multiplier: Annotated[
        Count, _pool(metavar="N", help="Tasks held per slot. Default: 2, more if they are short.")
    ] = None,
    max_tasks_per_child: Annotated[
        Count, _pool(metavar="N", help="Replace a process after this many tasks.")
    ] = None,
    max_memory_per_child: Annotated[
        Text, _pool(metavar="SIZE", help="Replace a process that is larger, in KiB or as 500MB.")
    ] = None,
    hostname: Annotated[
        Text, _node("-n", "--hostname", metavar="NAME", help="The node's name, such as w1@%h.")
    ] = None,
    loglevel: Annotated[
        LogLevel | None,
        _node(
            *("-l", "--loglevel"),
            metavar="LEVEL",
            help="debug, info, warning (the default) or error. info logs every task.",
            case_sensitive=False,
        ),
    ] = None,
    logfile: Annotated[
        Text, _node("-f", "--logfile", metavar="PATH", help="Log to a file, such as %n%I.log.")
    ] = None,
    log_format: Annotated[Text, _node(metavar="FORMAT", help="text or json.")] = None,
    pidfile: Annotated[Text, _node(metavar="PATH", help="Write the process id here.")] = None,
    statedb: Annotated[
        Text, _node("-S", "--statedb", metavar="PATH", help="Keep revocations in this file.")
    ] = None,
    beat: Annotated[bool, _node("-B", "--beat", help="Also send the app's schedules.")] = False,
    events: Annotated[
        bool, _node("-E", "--events", "--task-events", help="Always send task events.")
    ] = False,
    http_port: Annotated[
        Count, _node(metavar="PORT", help="Serve /metrics, /healthz and /readyz.")
    ] = None,
    http_host: Annotated[
        Text, _node(metavar="ADDRESS", help="Where to serve them. Default: 127.0.0.1.")
    ] = None,
    autoreload: Annotated[
        bool, _node("--autoreload", "--reload", help="Restart when a task module changes.")
    ] = False,
    detach: Annotated[bool, _node("-D", "--detach", help="Run in the background.")] = False,
    check: Annotated[bool, _node("--check", help="Only check the app and the options.")] = False,
) -> None:
    """Run tasks until stopped. TERM or Ctrl-C lets running tasks finish; QUIT requeues them."""
    from aqworker.cli import bridging, daemon, reloading, serving
    from aqworker.worker import node
    from aqworker.worker.observe import logs
    from aqworker.worker.worker import Worker

    if not source.has_app:
        raise ImproperlyConfigured("a worker needs tasks. Name their module, as in -A shop.tasks")
    daemon.outlive_early_signals()
    name = node.node_name(hostname)
    launch = daemon.detach() if detach else daemon.Launch()
    modules, unwanted = split_names(include), split_names(exclude)
    named = queues and split_names(queues)
    try:
        app = source.load()
        for module in modules:
            import_user_module(module)
        bridges = [] if celery is None else [bridging.to_celery(celery, named, unwanted)]
    except AqworkerError as error:
        if autoreload:
            reloading.restart(source.program_words, error)
        raise
    if green.is_patched():
        raise ImproperlyConfigured(
            "gevent has turned this process's threads into greenlets, which a worker's event loop "
            "would never let run. Start the worker as `aqworker -A MODULE run`, and patch only "
            "with monkey.patch_all(), which that command applies to its pool processes alone"
        )

    flags = {
        "worker_concurrency": concurrency,
        "worker_coroutines": coroutines,
        # Celery's scripts pass -P prefork to mean the default, which the setting overrides.
        "worker_pool": None if (pool or "").strip().lower() == "prefork" else pool,
        "worker_loop": loop,
        "worker_autoscale": autoscale,
        "worker_prefetch_multiplier": prefetch_multiplier,
        "worker_max_tasks_per_child": max_tasks_per_child,
        "worker_max_memory_per_child": max_memory_per_child,
        "worker_log_format": log_format,
        "worker_state_db": statedb,
        "worker_send_task_events": events or None,
        "worker_http_port": http_port,
        "worker_http_host": http_host,
        "task_soft_time_limit": soft_time_limit,
        "task_time_limit": time_limit,
    }
    app.conf.update(**{setting: value for setting, value in flags.items() if value is not None})
    if http_host is not None and app.conf.worker_http_port is None:
        raise ImproperlyConfigured("--http-host needs --http-port")
    # A pool child must import the app's module too, and in the same order as this process.
    app.conf.imports = (*source.modules, *app.conf.imports, *modules)

    if named and bridges and not app.conf.task_create_missing_queues:  # the rest are Celery's alone
        named = [each for each in named if each in app.choose_queues(None, app.conf)]
    chosen = [each for each in app.choose_queues(named, app.conf) if each not in unwanted]
    worker = Worker(app, queues=chosen, hostname=hostname, embedded=False, bridges=bridges)
    for mistake in mistakes.find(app):
        warn(f"Warning: {mistake}")
    if check:
        return
    with daemon.pid_file(node.expand_path(pidfile, name) if pidfile else None):
        launch.log = logs.set_up(loglevel, app.conf.worker_log_format, logfile, name)
        with launch.in_background():
            ending = serving.serve(worker, launch, autoreload, beat)
        if ending.restart and autoreload and source.program_words:
            reloading.restart(source.program_words)
        elif ending.restart:
            daemon.restart()
    if ending.abandon:
        daemon.exit_now()
