"""A thread with one connection to one relay. `_transact` is the hand-over."""

import threading
import time

from notifyd import pulse
from notifyd.log import log
from notifyd.processor import transitions
from notifyd.processor.ledger import Ledger
from notifyd.processor.line import Line
from notifyd.processor.outgoing import Outgoing, Preparer
from notifyd.processor.recorder import Recorder
from notifyd.processor.relay import Relay
from notifyd.smtp.dialer import RelayUnavailable
from notifyd.smtp.faults import Fate, Verdict
from notifyd.smtp.session import Session, Verdicts

_IDLE_CONNECTION_LIFE = 30
_FOLLOWER_PATIENCE = 1


class Sender(threading.Thread):
    def __init__(self, relay: Relay, line: Line, preparer: Preparer, ledger: Ledger, recorder: Recorder) -> None:
        super().__init__(name=f"sender for {relay.name}", daemon=True)
        self._relay = relay
        self._line = line
        self._preparer = preparer
        self._ledger = ledger
        self._recorder = recorder
        self._session: Session | None = None
        self._follower: Outgoing | None = None

    def run(self) -> None:
        while not self._line.closed:
            if claimed := self._line.take(self, self._relay, _IDLE_CONNECTION_LIFE):
                with pulse.working():
                    self._send_all(self._preparer.prepare(claimed))
            if not (claimed and self._session and self._session.is_ready_for(None)):
                self._hang_up()
            if claimed:
                self._line.step_back(self, self._relay)
        self._hang_up()

    def _transact(self, session: Session, outgoing: Outgoing) -> Verdicts | None:
        """Steps 2 to 4 for a row that has been claimed (step 1). None if the row was withdrawn."""
        claimed, mail, envelope = outgoing.claimed, outgoing.mail, outgoing.envelope

        # 2. Everything but the final dot. Until that, the relay keeps nothing.
        refusals = session.offer(envelope)
        accepted = [address for address in envelope.recipients if address not in refusals]
        if not accepted:
            return refusals
        self._pick_follower(session, outgoing)

        # 3. Commit the hand-over. Without that there is no dot, and hanging up discards the mail.
        mark = transitions.handed_over(claimed.row, self._relay.name, mail.stamp, mail.recipients, accepted)
        if not self._ledger.hand_over(claimed, mark):
            session.close()
            return None

        # 4. The dot, and the reply, for the caller to record.
        if not (verdict := session.objection()):
            session.send_dot(then=self._follower.envelope if self._follower else None)
            if self._follower and not session.answers_within(_FOLLOWER_PATIENCE):
                self._release_follower()
            verdict = session.read_verdict()
        return refusals | dict.fromkeys(accepted, verdict)

    def _send_all(self, outgoing: Outgoing | None) -> None:
        """This mail and each follower in turn."""
        self._relay.charge((len(outgoing.envelope.recipients) if outgoing else 0) - 1)
        while outgoing:
            began = time.monotonic()
            try:
                self._send(outgoing, began)
            except RelayUnavailable as error:
                self._hang_up()
                self._relay.failed(str(error), began=began)
                self._recorder.release(outgoing.claimed, error=f"relay {self._relay.name}: {error}")
            except Exception as error:
                log.error("row_failed", id=outgoing.claimed.row.id, exc_info=error)
                self._hang_up()
                self._recorder.abandon(outgoing.claimed)
            if not self._session:
                self._release_follower()
            outgoing, self._follower = self._follower, None

    def _send(self, outgoing: Outgoing, began: float) -> None:
        if not (self._session and self._session.is_ready_for(outgoing.envelope)):
            self._session = self._redial()
        if not self._session.can_carry(outgoing.envelope):
            if not (plain := self._preparer.prepare(outgoing.claimed, ascii_only=True)):
                return
            outgoing = plain

        was_used = self._session.transactions > 0
        verdicts = self._transact(self._session, outgoing)
        if verdicts and was_used and _relay_fault(verdicts) and not _dot_was_taken(verdicts):
            # Relays end connections that are old or idle, and that says nothing about them or the row.
            self._session = self._redial()
            verdicts = self._transact(self._session, outgoing)

        if verdicts is None:
            self._recorder.withdraw(outgoing.claimed)
        else:
            self._account_for(outgoing, verdicts, began)

    def _account_for(self, outgoing: Outgoing, verdicts: Verdicts, began: float) -> None:
        claimed, mail, relay = outgoing.claimed, outgoing.mail, self._relay
        at = claimed.now()
        blamed = self._recorder.blamed(claimed.row, relay.name, verdicts)
        unblamed = {address: verdict for address, verdict in verdicts.items() if address not in blamed}
        self._judge_relay(list(unblamed.values()), claimed.row.id, began)
        failing_over = relay.outage and self._line.preferred_relay() not in (relay, None)
        this = transitions.Try(
            claim=claimed.claim,
            relay=relay.name,
            at=at,
            stamp=mail.stamp,
            everyone=mail.recipients,
            verdicts=verdicts,
            blamed=blamed,
            relay_wait=relay.wait_for(claimed.row) if _relay_fault(unblamed) and not failing_over else 0,
        )
        self._recorder.tried(claimed, this)

    def _judge_relay(self, verdicts: list[Verdict], row_id: int, began: float) -> None:
        took_mail = any(verdict.fate is Fate.SENT for verdict in verdicts)
        trouble = [verdict for verdict in verdicts if verdict.fate in (Fate.RELAY, Fate.DROPPED, Fate.UNCERTAIN)]
        if trouble and not took_mail:
            self._hang_up()
            fate, reason = trouble[0]
            self._relay.failed(reason, began=began, row_id=row_id, broke_off=fate is not Fate.RELAY)
        elif verdicts:
            self._relay.worked(began=began, took_mail=took_mail)

    def _pick_follower(self, session: Session, current: Outgoing) -> None:
        """The next envelope can share a round trip with this dot.

        A relay that chokes on it may lose this mail's 250, so nothing follows a mail that can't be resent.
        """
        if self._follower or not session.can_chain or not current.claimed.row.resend_if_uncertain:
            return
        if claimed := self._line.take_following(self._relay):
            self._follower = self._preparer.prepare(claimed)

    def _release_follower(self) -> None:
        if self._follower:
            self._recorder.release(self._follower.claimed)
            self._follower = None

    def _redial(self) -> Session:
        if self._session:
            self._session.close()
        return self._relay.dialer.dial()

    def _hang_up(self) -> None:
        if self._session:
            self._session.close()
            self._session = None
        self._relay.connected.discard(self)


def _relay_fault(verdicts: Verdicts) -> bool:
    return any(verdict.fate in (Fate.RELAY, Fate.DROPPED) for verdict in verdicts.values())


def _dot_was_taken(verdicts: Verdicts) -> bool:
    return any(verdict.fate in (Fate.SENT, Fate.UNCERTAIN) for verdict in verdicts.values())
