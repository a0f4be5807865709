"""Pieces of SQL on which several statements, or a statement and its index, must agree."""

LAST_ID = 2**63 - 1

WAITING = "status = 'incomplete' AND retries_left > 0 AND claim IS NULL"
FINISHED = "status <> 'incomplete' AND claim IS NULL"
MAY_HAVE_GONE = "(status IN ('done', 'partial', 'uncertain') OR uncertain_attempts > 0)"
ADDRESSEES = "notifyd.addressees(recipient, cc, bcc)"

_PLAIN_CONTENT = ("recipient", "cc", "bcc", "reply_to", "sender", "subject", "body_text", "body_html", "raw")
_JSON_CONTENT = ("headers", "attachments")

CONTENT = {name: name for name in _PLAIN_CONTENT} | {name: f"{name}::text" for name in _JSON_CONTENT}
"""How to read each column that goes into the mail."""

# Both functions read a stored value's length without fetching the value.
CONTENT_SIZE = " + ".join(
    [f"coalesce(octet_length({name}), 0)::bigint" for name in _PLAIN_CONTENT]
    + [f"coalesce(pg_column_size({name}), 0)" for name in _JSON_CONTENT]
)
