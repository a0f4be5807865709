"""The control question: would the relay, right now, take mail for addresses that it lately accepted?

It tells a refused recipient from a refused account, whatever the words of the refusal. Pure.
"""

import itertools
from collections import deque
from collections.abc import Collection, Iterable

from notifyd.policy.replies import MAX_REFUSALS, Fate, Stage, Verdict, Verdicts

CONTROLS = 3

_DOMAINS_KEPT = 20


class Controls:
    """The addresses that one relay accepted most recently."""

    def __init__(self) -> None:
        self._by_domain: dict[str, deque[str]] = {}

    def add(self, addresses: Iterable[str]) -> None:
        for address in addresses:
            latest = self._by_domain.pop(domain_of(address), None) or deque(maxlen=CONTROLS)
            if address not in latest:
                latest.appendleft(address)
            self._by_domain[domain_of(address)] = latest
            if len(self._by_domain) > _DOMAINS_KEPT:
                del self._by_domain[next(iter(self._by_domain))]

    def choose(self, refused: Collection[str]) -> list[str]:
        """From different domains where there are any, and one from a refused address's own."""
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*reversed(self._by_domain.values())))
        known = sorted(filter(None, in_turn), key=lambda each: each in refused)
        domains = set(map(domain_of, refused))
        neighbour = [each for each in known if domain_of(each) in domains and each not in refused][:1]
        return list(dict.fromkeys(neighbour + known))[:CONTROLS]

    def put_last(self, addresses: Iterable[str]) -> None:
        """These were all refused, and may share one provider's trouble. The next question tries other domains."""
        failed = {domain: self._by_domain[domain] for domain in map(domain_of, addresses) if domain in self._by_domain}
        self._by_domain = failed | self._by_domain


class Inquiry:
    """The questions that follow one transaction's refusals, and what the answers have shown.

    The first names the controls. If one passes, each further question names some of the addresses that were refused
    with a 5xx, and then passing controls three times. A rolling limit opens and shuts, so it can fake the first
    answer; but having just refused, it won't take three in a row.

    Postfix refuses a sender at RCPT too. So if no control passes, they are named again with the usual return path.
    """

    def __init__(self, verdicts: Verdicts, controls: list[str], return_path: str, usual_return_path: str) -> None:
        self.return_path = return_path
        self._usual_return_path = usual_return_path
        self.passed: list[str] = []
        self.refused_controls: Verdicts = {}
        self.confirmed: set[str] = set()
        """Refused once more in the same way, while the controls passed."""
        self.given_to_good_addresses: list[Verdict] = []
        """Refusals that prove nothing just now, as an address got one that is also accepted."""
        self._verdicts = verdicts
        self._unconfirmed = [address for address, each in verdicts.items() if needs_control(each) and each.is_5xx]
        self._asked_again: list[str] = []
        self.question = controls
        """The addresses to name next. Empty when there is no more to ask."""

    def hear(self, answers: list[Verdict | None]) -> None:
        """For each address of the question, its refusal or None."""
        again, controls = answers[: len(self._asked_again)], answers[len(self._asked_again) :]
        if not self._asked_again:
            by_address = dict(zip(self.question, controls, strict=True))
            self.passed = [address for address, refusal in by_address.items() if not refusal]
            self.refused_controls = {address: refusal for address, refusal in by_address.items() if refusal}
            if not self.passed and self.return_path != self._usual_return_path:
                self.return_path, self._unconfirmed = self._usual_return_path, []
                return
        if self._asked_again or not self.passed:  # else a refused control may simply have died
            self.given_to_good_addresses += filter(None, controls)
        for address, refusal in zip(self._asked_again, again, strict=True):
            if not refusal:
                self.given_to_good_addresses.append(self._verdicts[address])
            elif refusal.codes == self._verdicts[address].codes and not any(controls):
                self.confirmed.add(address)

        self._asked_again, self._unconfirmed = self._unconfirmed[:MAX_REFUSALS], self._unconfirmed[MAX_REFUSALS:]
        goes_on = self._asked_again and not self.given_to_good_addresses
        self.question = self._asked_again + (self.passed * CONTROLS)[:CONTROLS] if goes_on else []


def needs_control(verdict: Verdict) -> bool:
    if verdict.stage is Stage.MAIL:
        # With pipelining, a relay that hangs up at RCPT may lose its answer to MAIL too.
        return verdict.fate is Fate.DROPPED
    return verdict.stage is Stage.RCPT and verdict.fate not in (Fate.EXCESS, Fate.UNFIT)


def domain_of(address: str) -> str:
    return address.rpartition("@")[2]
