"""The job that reads bounces from an IMAP folder. It opens the folder read-only, and so changes nothing there."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from imapclient import IMAPClient
from imapclient.exceptions import IMAPClientAbortError, IMAPClientError

from notifyd.config.settings import ImapSettings
from notifyd.config.values import tls_context
from notifyd.feedback.bounces import MAX_BYTES
from notifyd.feedback.intake import record_reports
from notifyd.model.text import excerpt, redacted
from notifyd.runtime import metrics, pulse
from notifyd.runtime.log import log
from notifyd.store.database import Database
from notifyd.transports.oauth import TokenError, Tokens

_UIDS_AT_ONCE = 10_000

_POSITION = "SELECT last_uid FROM notifyd.mailboxes WHERE name = %(name)s AND uid_validity = %(validity)s"
# Several daemons may read at once. Reading a report twice does no harm, but the saved position must not move back.
_SAVE_POSITION = """
    INSERT INTO notifyd.mailboxes AS old (name, uid_validity, last_uid) VALUES (%(name)s, %(validity)s, %(uid)s)
    ON CONFLICT (name) DO UPDATE SET uid_validity = excluded.uid_validity, last_uid = excluded.last_uid
    WHERE old.uid_validity <> excluded.uid_validity OR old.last_uid < excluded.last_uid
"""


class MailboxUnavailable(Exception):
    pass


class BounceMailbox:
    def __init__(self, database: Database, settings: ImapSettings) -> None:
        self._database = database
        self._settings = settings
        self.name = f"{settings.username}@{settings.host}:{settings.port}/{settings.folder}"
        self._tokens = settings.oauth2 and Tokens(settings.oauth2, self.name, settings.timeout, database)
        self._is_down = False
        self._stopping = threading.Event()

    def run_once(self) -> None:
        """Raises DatabaseError. After a failure it waits for the next run, since rapid logins get accounts locked."""
        try:
            # A slow IMAP server must not make the watchdog restart the daemon.
            with pulse.unwatched(), self._opened() as (client, folder):
                if self._is_down:
                    log.info("mailbox_up", mailbox=self.name)
                self._is_down = False
                self._read_new(client, folder)
        except MailboxUnavailable as error:
            if not self._is_down:
                log.error("mailbox_down", mailbox=self.name, error=str(error))
            self._is_down = True
        metrics.mailbox_up.labels(self.name).set(not self._is_down)

    def check(self) -> int:
        """How many mails the folder has. Raises MailboxUnavailable."""
        with self._opened() as (_, folder):
            return int(folder[b"EXISTS"])

    def stop(self) -> None:
        self._stopping.set()

    def _read_new(self, client: IMAPClient, folder: dict[bytes, Any]) -> None:
        # If UIDVALIDITY has changed, the saved UID is meaningless, so the whole folder is read again.
        position = {"name": self.name, "validity": folder[b"UIDVALIDITY"]}
        done = self._database.value(_POSITION, position) or 0
        for uid in _uids_after(client, done) if folder[b"EXISTS"] else ():
            if self._stopping.is_set():
                return
            record_reports(self._database, self._fetch(client, uid))
            self._database.execute(_SAVE_POSITION, position | {"uid": uid})

    def _fetch(self, client: IMAPClient, uid: int) -> bytes:
        try:
            fetched = client.fetch([uid], [f"BODY.PEEK[]<0.{MAX_BYTES}>"]).get(uid, {})
        except IMAPClientAbortError:
            raise
        except IMAPClientError as error:  # one unreadable mail must not block the rest
            log.warning("feedback_ignored", mailbox=self.name, uid=uid, error=excerpt(str(error)))
            return b""
        return next((value for key, value in fetched.items() if key.startswith(b"BODY") and value), b"")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[IMAPClient, dict[bytes, Any]]]:
        settings, step = self._settings, "can't connect (check host, port and security)"
        secret = settings.password and settings.password.get_secret_value()
        try:
            tls, is_tls = tls_context(settings.ca_file), settings.security == "tls"
            with IMAPClient(
                settings.host, settings.port, ssl=is_tls, ssl_context=tls, timeout=settings.timeout
            ) as client:
                if settings.security == "starttls":
                    client.starttls(tls)
                step = "login refused (check username, and password or oauth2)"
                if self._tokens:
                    client.oauth2_login(settings.username, secret := self._tokens.get())
                elif f"{settings.username}{secret}".isascii():
                    client.login(settings.username, secret)
                else:  # LOGIN takes only ASCII
                    client.plain_login(settings.username, secret)
                step = f"can't read the folder {settings.folder}"
                yield client, client.select_folder(settings.folder, readonly=True)
        except (OSError, IMAPClientError, TokenError) as error:
            raise MailboxUnavailable(f"{step}: {excerpt(redacted(str(error), secret or None), 300)}") from None


def _uids_after(client: IMAPClient, done: int) -> Iterator[int]:
    """Searches in ranges, since a search's answer is one line, whose length is limited."""
    last, width = max(client.search(["UID", "*"]), default=0), _UIDS_AT_ONCE
    while done < last:
        end = min(done + width, last)
        yield from (found := sorted(client.search(["UID", f"{done + 1}:{end}"])))
        done, width = end, _UIDS_AT_ONCE if found else 2 * width
