"""Turning a claimed row into a mail for one transaction, or ending it if there is none to send."""

import contextlib
import threading
from dataclasses import dataclass

from notifyd.config.settings import Settings
from notifyd.log import log
from notifyd.mail.compose import Composer, Mail, Stamp
from notifyd.mail.content import Content, InvalidMail
from notifyd.mail.signing import SigningKey
from notifyd.processor.recorder import Recorder
from notifyd.processor.transitions import next_recipients
from notifyd.rows import Status
from notifyd.smtp.session import MAX_RECIPIENTS, Envelope
from notifyd.store.claims import Claimed, Claims
from notifyd.store.database import DatabaseDown, DatabaseError


@dataclass(frozen=True, slots=True)
class Outgoing:
    claimed: Claimed
    mail: Mail
    envelope: Envelope


class Preparer:
    def __init__(self, settings: Settings, claims: Claims, recorder: Recorder) -> None:
        self._claims = claims
        self._recorder = recorder
        self._composer = Composer(
            sender=settings.mail.sender,
            max_size=settings.mail.max_size,
            return_path=settings.mail.return_path,
            redirect_to=settings.mail.redirect_to,
            keys=tuple(
                SigningKey(key.domain, key.selector, key.private_key.get_secret_value()) for key in settings.dkim
            ),
        )
        # Building takes several times a mail's size in memory, so large ones take turns.
        self._building_a_large_one = threading.Lock()

    def prepare(self, claimed: Claimed, *, ascii_only: bool = False) -> Outgoing | None:
        """None if nothing is to be sent, in which case the row has been recorded."""
        try:
            return self._prepare(claimed, ascii_only)
        except InvalidMail as error:
            self._recorder.refuse(claimed, Status.REJECTED, str(error))
        except DatabaseDown:
            self._recorder.release(claimed)
        except DatabaseError as error:
            self._recorder.fail(claimed, f"the row can't be read: {error}")
        except Exception as error:
            log.error("row_failed", id=claimed.row.id, exc_info=error)
            self._recorder.fail(claimed, f"{type(error).__name__} while building the mail; the log has the place")
        return None

    def _prepare(self, claimed: Claimed, ascii_only: bool) -> Outgoing | None:
        if claimed.duplicate_of:
            reason = f"row {claimed.duplicate_of} has the same idempotency_key, and was or may have been sent"
            self._recorder.refuse(claimed, Status.DUPLICATE, reason)
        elif claimed.row.overdue or claimed.row.status is not Status.INCOMPLETE or not claimed.row.retries_left:
            self._recorder.release(claimed)  # which gives it its final status
        elif not (mail := self._compose(claimed, ascii_only)):
            self._recorder.release(claimed)
        elif not (recipients := next_recipients(claimed.row, mail.recipients)):
            self._recorder.refuse(claimed, Status.REJECTED, "none of its recipients is left to try")
        else:
            return Outgoing(claimed, mail, Envelope(mail.return_path, recipients[:MAX_RECIPIENTS], mail.data))
        return None

    def _compose(self, claimed: Claimed, ascii_only: bool) -> Mail | None:
        self._composer.check_size(claimed.size)
        row = claimed.row
        with contextlib.nullcontext() if claimed.content else self._building_a_large_one:
            if not (columns := claimed.content or self._claims.load_content(row)):
                return None
            return self._composer.compose(
                Content(**columns),
                now=claimed.now(),
                stamp=Stamp(row.message_id, row.date_header) if row.message_id and row.date_header else None,
                is_retry=claimed.is_retry,
                ascii_only=ascii_only,
            )
