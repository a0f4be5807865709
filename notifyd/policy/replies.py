"""A first guess at what a reply means, from its code and words. `processor/blame.py` decides, by evidence."""

import re
from enum import StrEnum
from typing import NamedTuple

MAX_REFUSALS = 8  # since the last accepted mail: from 10 on Postfix pauses before each reply, and at 20 it hangs up


class Stage(StrEnum):
    CONNECT = "connect"
    """Everything up to and including the login."""
    MAIL = "MAIL"
    RCPT = "RCPT"
    DATA = "DATA"
    BODY = "the body"
    DOT = "the final dot"


class Reply(NamedTuple):
    code: int
    """0 if none came; the text then says what happened instead."""
    text: str

    @property
    def ok(self) -> bool:
        return 200 <= self.code < 300

    def __str__(self) -> str:
        return f"{self.code} {self.text}".strip() if self.code else self.text


class Fate(StrEnum):
    SENT = "sent"
    UNCERTAIN = "uncertain"
    """The dot went out and no answer came."""
    RELAY = "relay"
    """The relay's or the account's fault."""
    DROPPED = "dropped"
    """The connection ended before the dot was taken."""
    EXCESS = "excess"
    """Nobody's fault: the recipient belongs in a further transaction."""
    TEMPORARY = "temporary"
    UNCLEAR = "unclear"
    """A 5xx that a wrong setting could cause."""
    FINAL = "final"
    UNFIT = "unfit"
    """This relay can't take this message: it is too large, malformed, or needs an extension."""


class Verdict(NamedTuple):
    fate: Fate
    reason: str
    stage: Stage | None = None
    """None if the relay was never asked."""
    codes: str = ""
    """Such as "550 5.1.1". Unlike the words, these are the same each time that one cause strikes."""

    @property
    def is_5xx(self) -> bool:
        return self.codes.startswith("5")


Verdicts = dict[str, Verdict]


def words(*patterns: str) -> re.Pattern[str]:
    """Any of them, in any letter case."""
    return re.compile("|".join(patterns), re.IGNORECASE)


_ENHANCED_CODE = re.compile(r"#?[245]\.(\d{1,3}\.\d{1,3})\b")
# A word in a quoted address or link means nothing, nor does what Postfix puts before any refusal of RCPT.
_NOISE = re.compile(r"<[^>]*>|\S+@\S+|https?://\S+|Recipient address rejected:")

_TOO_MANY_RECIPIENTS = words(r"too many (recipients|rcpt)", r"recipient (limit|count)", r"max\w* .{0,20}recipients")
_PER_PERIOD = words(r"\b(daily|hourly|day|hour|minute|rate)\b")
_THEIR_MAILBOX = words(r"mailbox", r"inbox", r"trying to (reach|contact)", r"recipient'?s? (address|account|is)")
_THROTTLING = words(
    r"throttl",
    r"rate.?limit|\brate\b.{0,20}exceeded|sending rate|unusual rate|too fast|slow down",
    r"(daily|hourly|sending|submission|message|relay|account|sender).{0,30}quota",
    r"(daily|hourly|sending|relay).{0,30}limit|per (day|hour|minute|second)|limited to \d+ messages",
    r"too many (messages|e?mails|connections|concurrent|login)|concurren|\bcredits\b|probation",
)
_LOGIN = words(
    r"authentication (is )?(required|failed|unsuccessful)",
    r"not authenticated|must authenticate|must issue a starttls",
)
_ACCOUNT_CODES = words(r"4\.5$", r"7\.(8|30|57|139)$", r"2\.25[1345]$")
_SETTINGS = words(
    r"relay|auth|log.?in|sender|\bfrom\b|client host|\b(helo|ehlo|ip|spf|dkim|dmarc|rdns|ptr)\b",
    r"access denied|not (permitted|allowed|verified)|(block|black).?list|blocked|spamhaus|sandbox",
)
_SOME_LIMIT = words(r"limit|quota|exceed|too many")
_TOO_LARGE = ("3.4", "2.3")
_NO_SUCH_RECIPIENT = ("1.1", "1.2", "1.3", "1.6", "1.10")


def judge(stage: Stage, reply: Reply) -> Fate:
    """Classify an error or a final reply."""
    code, text, enhanced = reply.code, _NOISE.sub("", reply.text), _enhanced_code(reply)

    if stage is Stage.CONNECT:
        return Fate.RELAY
    if stage is Stage.DOT and reply.ok:
        return Fate.SENT
    if not 400 <= code < 600:
        return Fate.UNCERTAIN if stage is Stage.DOT else Fate.DROPPED
    if code >= 500 and (enhanced in _TOO_LARGE or enhanced.startswith("6.")):
        return Fate.UNFIT
    if stage is Stage.RCPT and code != 421 and (fate := _about_the_recipient(code, enhanced, text)):
        return fate
    if _is_about_the_account(stage, code, enhanced, text):
        return Fate.RELAY
    if code == 421:
        return Fate.RELAY if stage is Stage.MAIL else Fate.DROPPED
    if code < 500:
        return Fate.TEMPORARY

    plain_refusal = code in (501, 550, 551, 552, 553) and enhanced in ("", "0.0", "1.0", "2.1", "5.0")
    may_be_ours = _SETTINGS.search(text) or (_SOME_LIMIT.search(text) and not _THEIR_MAILBOX.search(text))
    return Fate.FINAL if stage is Stage.RCPT and plain_refusal and not may_be_ours else Fate.UNCLEAR


def verdict(stage: Stage, reply: Reply) -> Verdict:
    if not reply.code:
        return Verdict(judge(stage, reply), f"{reply} (at {stage})", stage)
    enhanced = _enhanced_code(reply)
    codes = f"{reply.code} {reply.code // 100}.{enhanced}" if enhanced else str(reply.code)
    return Verdict(judge(stage, reply), str(reply), stage, codes)


def _enhanced_code(reply: Reply) -> str:
    """Without its first digit, which only repeats the reply code's."""
    return found[1] if (found := _ENHANCED_CODE.match(reply.text)) else ""


def _about_the_recipient(code: int, enhanced: str, text: str) -> Fate | None:
    if code >= 500 and enhanced in _NO_SUCH_RECIPIENT and "sender" not in text.lower():
        return Fate.FINAL
    if code not in (451, 452, 550, 552) or _PER_PERIOD.search(text):
        return None
    if enhanced == "5.3" or _TOO_MANY_RECIPIENTS.search(text):
        return Fate.EXCESS
    if enhanced in ("2.1", "2.2"):  # the recipient's own quota, which is not the account's
        return Fate.TEMPORARY if code < 500 else Fate.FINAL
    return None


def _is_about_the_account(stage: Stage, code: int, enhanced: str, text: str) -> bool:
    if code in (432, 530, 534, 535, 538) or (code == 452 and stage is Stage.MAIL):
        return True
    if _ACCOUNT_CODES.match(enhanced) or _LOGIN.search(text):
        return True
    if (stage is Stage.RCPT or code == 552) and _THEIR_MAILBOX.search(text):
        return False
    if stage is not Stage.RCPT and (enhanced == "3.1" or (code, enhanced) == (554, "2.2")):
        return True  # the relay's disk, or Microsoft 365's Sent Items, is full
    return bool(_THROTTLING.search(text)) or (stage in (Stage.MAIL, Stage.DATA) and "quota" in text.lower())
