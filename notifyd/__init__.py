"""Send e-mail from PostgreSQL: queue a mail in your own transaction, and the notifyd daemon does the rest."""

from notifyd.client.producer import enqueue, enqueue_async, enqueue_many, enqueue_many_async
from notifyd.mail.content import Attachment, InvalidMail

__all__ = ["Attachment", "InvalidMail", "enqueue", "enqueue_async", "enqueue_many", "enqueue_many_async"]
