"""From a claimed row to a mail for one transaction, or to the reason why there is none. It records nothing."""

import contextlib
import functools
import threading
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from notifyd.claimed import Claimed
from notifyd.config.settings import RelaySettings, Settings
from notifyd.log import log
from notifyd.mail.compose import Composer, Mail, Stamp
from notifyd.mail.content import Content, InvalidMail, RenderingFailed
from notifyd.mail.signing import SigningKey
from notifyd.processor.outcomes import Defer, Refuse
from notifyd.processor.transitions import next_recipients
from notifyd.rows import Row, Status
from notifyd.smtp.faults import Fate, Verdict
from notifyd.smtp.session import MAX_RECIPIENTS, Envelope, Verdicts
from notifyd.store.claims import Claims
from notifyd.store.database import DatabaseDown, DatabaseError

if TYPE_CHECKING:
    from notifyd.templates.rendering import Templates


@dataclass(frozen=True, slots=True)
class Ready:
    claimed: Claimed
    mail: Mail
    envelope: Envelope

    @property
    def everyone(self) -> list[str]:
        return [*self.mail.recipients, *self.mail.unusable]

    def new_rejections(self) -> Verdicts:
        """For the recipients who are no address, unless an earlier try has recorded them."""
        standings = self.claimed.row.recipient_status
        recorded = {
            entry for entry in self.mail.unusable.keys() & standings if standings[entry]["status"] == "rejected"
        }
        return {entry: Verdict(Fate.FINAL, why) for entry, why in self.mail.unusable.items() if entry not in recorded}

    def only_for(self, recipients: list[str]) -> Self:
        return replace(self, envelope=replace(self.envelope, recipients=recipients))


class Preparer:
    """For one relay."""

    def __init__(self, settings: Settings, relay: RelaySettings, claims: Claims) -> None:
        self._settings = settings
        self._claims = claims
        self._composer = Composer(
            sender=settings.mail.sender,
            max_size=settings.mail.max_size,
            return_path=settings.mail.return_path,
            redirect_to=settings.mail.redirect_to,
            headers=relay.headers,
            skips_bad_recipients=True,
            keys=tuple(
                SigningKey(key.domain, key.selector, key.private_key.get_secret_value()) for key in settings.dkim
            ),
        )
        # Building takes several times a mail's size in memory, so large ones take turns.
        self._building_a_large_one = threading.Lock()

    def prepare(self, claimed: Claimed, *, ascii_only: bool = False) -> Ready | Refuse | Defer:
        try:
            return self._prepare(claimed, ascii_only)
        except InvalidMail as error:
            return Refuse(Status.REJECTED, str(error))
        except RenderingFailed as error:
            return Defer(str(error), spends_try=True)
        except DatabaseDown:
            return Defer()
        except DatabaseError as error:
            return Defer(f"the row can't be read: {error}", spends_try=True)
        except Exception as error:
            log.error("row_failed", id=claimed.row.id, exc_info=error)
            return Defer(f"{type(error).__name__} while building the mail; the log has the place", spends_try=True)

    def _prepare(self, claimed: Claimed, ascii_only: bool) -> Ready | Refuse | Defer:
        row = claimed.row
        if claimed.duplicate_of:
            reason = f"row {claimed.duplicate_of} has the same idempotency_key, and was or may have been sent"
            return Refuse(Status.DUPLICATE, reason)
        if row.overdue or row.status is not Status.INCOMPLETE or not row.retries_left:
            return Defer()  # which gives it its final status
        if not (mail := self._compose(claimed, ascii_only)):
            return Defer()
        if not (recipients := next_recipients(row, mail.recipients)):
            return Refuse(Status.REJECTED, next(iter(mail.unusable.values()), "none of its recipients is left to try"))
        return Ready(claimed, mail, Envelope(mail.return_path, recipients[:MAX_RECIPIENTS], mail.data))

    def _compose(self, claimed: Claimed, ascii_only: bool) -> Mail | None:
        """None if the row has changed since it was claimed."""
        self._composer.check_size(claimed.size)
        row = claimed.row
        with contextlib.nullcontext() if claimed.content else self._building_a_large_one:
            if not (columns := claimed.content or self._claims.load_content(row)):
                return None
            content = Content(**columns)
            rendering = self._templates.render(content, {}) if _needs_rendering(content, row) else None
            mail = self._composer.compose(
                Content._make((content._asdict() | rendering).values()) if rendering else content,
                now=claimed.database_time(time.monotonic()),
                stamp=Stamp(row.message_id, row.date_header) if row.message_id and row.date_header else None,
                unique=f"{claimed.claim} {row.id}",  # the claim is random, and this saves a system call
                is_retry=claimed.is_retry,
                ascii_only=ascii_only,
            )
        return replace(mail, stamp=mail.stamp._replace(rendering=rendering)) if rendering else mail

    @functools.cached_property
    def _templates(self) -> "Templates":
        if not (path := self._settings.templates.path):
            raise RenderingFailed("the row has a template, and templates.path is not set")
        from notifyd.templates.rendering import Templates

        return Templates(path, self._settings.templates.locale)


def _needs_rendering(content: Content, row: Row) -> bool:
    """A try stores its rendering with its Message-ID, and later tries send that."""
    if not (content.template or "").strip() or content.raw is not None:
        return False
    return not row.message_id or (content.body_text is None and content.body_html is None)
