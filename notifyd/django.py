"""EMAIL_BACKEND = "notifyd.django.EmailBackend": Django's mail joins the surrounding transaction."""

from collections.abc import Sequence

from django.conf import settings
from django.core.mail import EmailMessage
from django.core.mail.backends.base import BaseEmailBackend
from django.db import DEFAULT_DB_ALIAS, DatabaseError, connections, transaction

from notifyd.producer import checked_values
from notifyd.store.inserts import insert_with_cursor


class EmailBackend(BaseEmailBackend):
    """Queues on the database alias in the NOTIFYD_DATABASE setting, or on the default one."""

    def send_messages(self, email_messages: Sequence[EmailMessage]) -> int:
        queued = 0
        for message in email_messages:
            try:
                if message.recipients():
                    _queue(message, getattr(settings, "NOTIFYD_DATABASE", DEFAULT_DB_ALIAS))
                    queued += 1
            except (ValueError, DatabaseError):
                if not self.fail_silently:
                    raise
        return queued


def _queue(message: EmailMessage, alias: str) -> None:
    # str() turns lazy translations into text.
    values = checked_values(
        {
            "recipient": [str(each) for each in message.to],
            "cc": [str(each) for each in message.cc] or None,
            "bcc": [str(each) for each in message.bcc] or None,
            "sender": str(message.from_email),
            "subject": str(message.subject),
            "raw": message.message(),
        }
    )
    # A savepoint, so that a failure which is silenced leaves the application's transaction usable.
    with transaction.atomic(using=alias), connections[alias].cursor() as cursor:
        insert_with_cursor(cursor, values)
