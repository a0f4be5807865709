"""migrate, run and demo. What only one of them needs is imported there, so that the other commands start quickly."""

import signal
from typing import Annotated

import typer

from notifyd.cli import output
from notifyd.cli.common import FAILED, MISCONFIGURED, ConfigOption, Failure, complain
from notifyd.config.loading import SettingsError, load_settings, settings_path
from notifyd.config.settings import LogSettings
from notifyd.log import configure_logging, log, silence_logging
from notifyd.store import schema
from notifyd.store.database import Database, DatabaseError


def migrate(config: ConfigOption = None) -> None:
    """Create or upgrade the tables. Safe to repeat."""
    from notifyd.store import migrations

    silence_logging()
    settings = load_settings(config)
    wake = settings.processor.wake_on_insert
    migrations.migrate(Database(settings.database.url), wake_on_insert=wake, say=complain)
    output.line(f"The schema is at revision {schema.REVISION}, and wake-ups on insert are {'on' if wake else 'off'}.")


def run(
    config: ConfigOption = None,
    once: Annotated[bool, typer.Option("--once", help="Run the processor and the janitor once, and exit.")] = False,
) -> None:
    """Run the daemon, until SIGTERM or SIGINT. SIGHUP reads the settings again."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the daemon is there to obey it
    from notifyd.daemon.endpoint import MetricsServer
    from notifyd.daemon.main import Daemon, ThreadDied

    configure_logging(LogSettings())
    try:
        settings = load_settings(config)
        configure_logging(settings.log)
        daemon = Daemon(settings, lambda: load_settings(config))
        if settings.metrics.listen and not once:
            try:
                MetricsServer(settings.metrics.listen, daemon.database, lambda: daemon.settings.all_routes)
            except OSError as error:
                raise SettingsError(settings_path(config), f"metrics.listen: {error.strerror}") from None
        daemon.run_once() if once else daemon.run()
    except (SettingsError, schema.SchemaError, DatabaseError, ThreadDied) as error:
        log.error("daemon_failed", error=str(error))
        raise typer.Exit(FAILED if isinstance(error, DatabaseError | ThreadDied) else MISCONFIGURED) from None


def demo(config: Annotated[str | None, typer.Option(hidden=True)] = None) -> None:
    """See it work, on a throwaway PostgreSQL and inbox."""
    from notifyd.demo.postgres import DemoError
    from notifyd.demo.tour import tour

    silence_logging()
    try:
        tour(output.line, output.table)
    except DemoError as error:
        raise Failure(str(error)) from None
