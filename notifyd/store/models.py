"""The schema, as the migrations must leave it. docs/tables.md says what each column means."""

from datetime import datetime
from typing import Any, ClassVar
from uuid import UUID

from sqlalchemy import (
    BigInteger,
    CheckConstraint,
    Computed,
    DateTime,
    Identity,
    Index,
    MetaData,
    SmallInteger,
    Text,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from notifyd.rows import Status
from notifyd.store.fragments import ADDRESSEES, FINISHED, WAITING

SCHEMA = "notifyd"

_NOW = text("now()")


class Base(DeclarativeBase):
    metadata = MetaData(schema=SCHEMA)
    type_annotation_map: ClassVar = {str: Text, datetime: DateTime(timezone=True)}


class Message:
    """The public columns, which the queue and the audit table share."""

    recipient: Mapped[str]
    cc: Mapped[str | None]
    bcc: Mapped[str | None]
    reply_to: Mapped[str | None]
    sender: Mapped[str | None]
    subject: Mapped[str | None]
    body_text: Mapped[str | None]
    body_html: Mapped[str | None]
    headers: Mapped[Any | None] = mapped_column(JSONB(none_as_null=True))
    attachments: Mapped[Any | None] = mapped_column(JSONB(none_as_null=True))
    raw: Mapped[bytes | None]
    retries_left: Mapped[int] = mapped_column(server_default="30")
    priority: Mapped[int] = mapped_column(SmallInteger, server_default=text("0"))
    send_after: Mapped[datetime] = mapped_column(server_default=_NOW)
    expires_at: Mapped[datetime | None]
    idempotency_key: Mapped[str | None]
    resend_if_uncertain: Mapped[bool] = mapped_column(server_default="true")
    metadata_: Mapped[Any | None] = mapped_column("metadata", JSONB(none_as_null=True))

    created_at: Mapped[datetime] = mapped_column(server_default=_NOW)
    handed_over_at: Mapped[datetime | None]
    message_id: Mapped[str | None]
    last_error: Mapped[str | None]
    attempts: Mapped[Any] = mapped_column(JSONB, server_default="[]")
    recipient_status: Mapped[Any] = mapped_column(JSONB, server_default="{}")
    uncertain_attempts: Mapped[int] = mapped_column(server_default="0")
    retry_of: Mapped[int | None] = mapped_column(BigInteger)


def _one_of(*statuses: Status) -> str:
    return "status IN ({})".format(", ".join(f"'{status}'" for status in statuses))


class Queue(Message, Base):
    __tablename__ = "queue"

    id: Mapped[int] = mapped_column(BigInteger, Identity(always=True), primary_key=True)
    status: Mapped[str] = mapped_column(server_default=Status.INCOMPLETE.value)
    finished_at: Mapped[datetime | None]

    next_try_at: Mapped[datetime | None]
    due_at: Mapped[datetime] = mapped_column(Computed("GREATEST(send_after, next_try_at)", persisted=True))
    date_header: Mapped[str | None]
    tries_spent: Mapped[int] = mapped_column(server_default="0")
    abandoned_claims: Mapped[int] = mapped_column(server_default="0")
    claim: Mapped[UUID | None]
    hand_over: Mapped[Any | None] = mapped_column(JSONB(none_as_null=True))

    __table_args__ = (
        CheckConstraint(_one_of(*Status), name="queue_status_is_known"),
        CheckConstraint(
            "LEAST(retries_left, uncertain_attempts, tries_spent, abandoned_claims) >= 0",
            name="queue_counts_are_not_negative",
        ),
        CheckConstraint(
            "jsonb_typeof(attempts) = 'array' AND jsonb_typeof(recipient_status) = 'object'"
            " AND NOT recipient_status @? '$.* ? (!exists(@.status))'",
            name="queue_history_has_its_shape",
        ),
        CheckConstraint("hand_over IS NULL OR claim IS NOT NULL", name="queue_hand_over_has_a_claim"),
        Index("queue_due", "priority", "due_at", "id", postgresql_where=text(WAITING)),
        Index("queue_claimed", "claim", postgresql_where=text("claim IS NOT NULL")),
        Index("queue_finished", "id", postgresql_where=text(FINISHED)),
        # Not partial, so that a plain ON CONFLICT (idempotency_key) finds it.
        Index("queue_idempotency_key", "idempotency_key", unique=True),
        Index("queue_retry_of", "retry_of", unique=True, postgresql_where=text("retry_of IS NOT NULL")),
    )


class Audit(Message, Base):
    __tablename__ = "audit"

    id: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)
    status: Mapped[str]
    finished_at: Mapped[datetime] = mapped_column(server_default=_NOW)

    archived_at: Mapped[datetime] = mapped_column(server_default=_NOW)
    purged_at: Mapped[datetime | None]

    __table_args__ = (
        CheckConstraint(_one_of(*list(Status)[1:]), name="audit_status_is_final"),
        Index("audit_finished", "finished_at", postgresql_include=["status"]),
        Index("audit_failed", "id", postgresql_where=text("status <> 'done'")),
        Index("audit_unpurged", "finished_at", postgresql_where=text("purged_at IS NULL")),
        Index("audit_addressees", text(ADDRESSEES), postgresql_using="gin"),
        Index("audit_idempotency_key", "idempotency_key", postgresql_where=text("idempotency_key IS NOT NULL")),
        Index("audit_retry_of", "retry_of", postgresql_where=text("retry_of IS NOT NULL")),
    )


class Lease(Base):
    """Kept apart from the rows, so that an application's row lock can't keep a heartbeat out."""

    __tablename__ = "leases"

    claim: Mapped[UUID] = mapped_column(primary_key=True)
    ends_at: Mapped[datetime]


class Outage(Base):
    """A relay that a daemon found down, so that `status` and `show` can say why mail is waiting."""

    __tablename__ = "outages"

    relay: Mapped[str] = mapped_column(primary_key=True)
    reason: Mapped[str]
    since: Mapped[datetime] = mapped_column(server_default=_NOW)
    seen_at: Mapped[datetime] = mapped_column(server_default=_NOW)
