"""Lists of columns. `make generate` writes this file from store/models.py, so change that and not this.

They are kept here so that neither the daemon nor an application has to load SQLAlchemy to know them.
"""

WRITTEN = {
    "recipient": "text",
    "cc": "text",
    "bcc": "text",
    "reply_to": "text",
    "sender": "text",
    "return_path": "text",
    "subject": "text",
    "headers": "jsonb",
    "body_text": "text",
    "body_html": "text",
    "attachments": "jsonb",
    "raw": "bytea",
    "retries_left": "integer",
    "send_after": "timestamp with time zone",
    "expires_at": "timestamp with time zone",
    "route": "text",
    "priority": "smallint",
    "idempotency_key": "text",
    "resend_if_uncertain": "boolean",
    "metadata": "jsonb",
}
"""What an application may write, with the type."""

CONTENT = (
    "recipient",
    "cc",
    "bcc",
    "reply_to",
    "sender",
    "return_path",
    "subject",
    "headers",
    "body_text",
    "body_html",
    "attachments",
    "raw",
)
"""What the mail is built from."""

PURGED = (
    "body_text",
    "body_html",
    "attachments",
    "raw",
)
"""What janitor.body_retention empties."""

COPIED = (
    "recipient",
    "cc",
    "bcc",
    "reply_to",
    "sender",
    "return_path",
    "subject",
    "headers",
    "body_text",
    "body_html",
    "attachments",
    "raw",
    "route",
    "priority",
    "idempotency_key",
    "resend_if_uncertain",
    "metadata",
)
"""What `notifyd retry` copies to the new row."""

ARCHIVED = (
    "id",
    "status",
    "finished_at",
    "recipient",
    "cc",
    "bcc",
    "reply_to",
    "sender",
    "return_path",
    "subject",
    "headers",
    "body_text",
    "body_html",
    "attachments",
    "raw",
    "retries_left",
    "send_after",
    "expires_at",
    "route",
    "priority",
    "idempotency_key",
    "resend_if_uncertain",
    "metadata",
    "created_at",
    "handed_over_at",
    "message_id",
    "last_error",
    "attempts",
    "recipient_status",
    "uncertain_attempts",
    "retry_of",
)
"""What the janitor moves to the audit table."""
