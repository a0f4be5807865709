"""check: everything that must work for mail to flow, without sending any."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import typer

from notifyd.cli import output
from notifyd.cli.common import FAILED, MISCONFIGURED, ConfigOption, JsonOption
from notifyd.config.loading import SettingsError, load_settings, settings_path
from notifyd.config.settings import RelaySettings, Settings
from notifyd.log import silence_logging
from notifyd.smtp.dialer import Dialer, RelayUnavailable
from notifyd.store import schema, wakeups
from notifyd.store.database import Database, DatabaseError


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str


def check(config: ConfigOption = None, json: JsonOption = False) -> None:
    """Check the settings, the database and each relay. Sends no mail."""
    silence_logging()
    findings = []
    for finding in _findings(config):
        findings.append(finding)
        if not json:
            output.line(f"{'ok' if finding.ok else 'FAILED':6}  {finding.check}: {finding.detail}")
    ok = all(finding.ok for finding in findings)
    if json:
        output.as_json({"ok": ok, "checks": [finding._asdict() for finding in findings]})
    if not ok:
        raise typer.Exit(FAILED if findings[0].ok else MISCONFIGURED)


def _findings(config: Path | None) -> Iterator[Finding]:
    try:
        settings = load_settings(config)
    except SettingsError as error:
        yield Finding("settings", False, str(error))
        return
    yield Finding("settings", True, str(settings_path(config)))
    yield from _database_findings(settings)
    yield from map(_relay_finding, settings.smtp.relays)


def _database_findings(settings: Settings) -> Iterator[Finding]:
    database = Database(settings.database.url, timeout=10)
    name, fix = "database", "check database.url, and that PostgreSQL is running"
    try:
        yield Finding(name, True, f"PostgreSQL {schema.server_version(database)}")
        name, fix = "schema", "check the role's GRANTs"
        schema.require_current_schema(database)
        if missing := schema.missing_privileges(database):
            yield Finding(name, False, f"the role lacks {', '.join(missing)}; {fix}")
        else:
            yield Finding(name, True, f"revision {schema.REVISION}")
        name, fix = "wake-ups", "check database.listen_url"
        yield Finding(name, *_wakeups(settings, database))
    except schema.SchemaError as error:
        yield Finding(name, False, str(error))
    except DatabaseError as error:
        yield Finding(name, False, f"{error}; {fix}")


def _wakeups(settings: Settings, database: Database) -> tuple[bool, str]:
    wanted = settings.processor.wake_on_insert
    if schema.wake_trigger_is_on(database) != wanted:
        return False, "the trigger doesn't match processor.wake_on_insert; run `notifyd migrate`"
    if not wanted:
        return True, f"off; mail goes every {output.span(settings.processor.interval)}"
    if not wakeups.wakeups_arrive(database, settings.database.listen_url or settings.database.url):
        return False, "LISTEN hears nothing; behind a pooler, set database.listen_url to PostgreSQL itself"
    return True, "an insert wakes the daemon"


def _relay_finding(relay: RelaySettings) -> Finding:
    try:
        Dialer(relay).dial().close()
    except RelayUnavailable as error:
        return Finding(f"relay {relay.name}", False, str(error))
    security = "no TLS" if relay.security == "none" else "TLS verified"
    login = f"logged in as {relay.username}" if relay.username else "no login"
    return Finding(f"relay {relay.name}", True, f"connected, {security}, {login}")
