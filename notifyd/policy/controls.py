"""The control question: would the relay, right now, take mail for addresses that it lately accepted?

It tells a refused recipient from a refused account, whatever the words of the refusal.
"""

import itertools
from collections import deque
from collections.abc import Collection, Iterable

from notifyd.model.addresses import domain_of
from notifyd.policy.replies import MAX_REFUSALS, Meaning, Stage, Verdict, Verdicts

CONTROLS = 3

_DOMAINS_KEPT = 20


class Controls:
    """The addresses that one relay accepted most recently, each with the id of its row."""

    def __init__(self) -> None:
        self._by_domain: dict[str, deque[tuple[str, int]]] = {}

    def add(self, addresses: Iterable[str], row_id: int) -> None:
        for address in addresses:
            latest = self._by_domain.pop(domain_of(address), None) or deque(maxlen=CONTROLS)
            if address not in dict(latest):
                latest.appendleft((address, row_id))
            self._by_domain[domain_of(address)] = latest
            if len(self._by_domain) > _DOMAINS_KEPT:
                del self._by_domain[next(iter(self._by_domain))]

    def forget(self, addresses: Collection[str]) -> None:
        for domain in self._by_domain.keys() & map(domain_of, addresses):
            kept = (each for each in self._by_domain[domain] if each[0] not in addresses)
            self._by_domain[domain] = deque(kept, maxlen=CONTROLS)

    def choose(self, refused: Verdicts) -> dict[str, int]:
        """From different domains, with one from a refused address's own. A domain that timed out would do so again."""
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*reversed(self._by_domain.values())))
        silent = {domain_of(address) for address, each in refused.items() if each.meaning is Meaning.TIMEOUT}
        known = [each for each in in_turn if each and domain_of(each[0]) not in silent]
        domains = set(map(domain_of, refused))
        neighbour = [each for each in known if domain_of(each[0]) in domains and each[0] not in refused][:1]
        return dict(list(dict(neighbour + known).items())[:CONTROLS])

    def put_last(self, addresses: Iterable[str]) -> None:
        """These were all refused, and may share one provider's trouble. The next question tries other domains."""
        failed = {domain: self._by_domain[domain] for domain in map(domain_of, addresses) if domain in self._by_domain}
        self._by_domain = failed | self._by_domain


class Inquiry:
    """The questions that follow one transaction's refusals, and what the answers have shown.

    The first names the controls. If one passes, each further question names some of the addresses that were called
    bad, and then passing controls three times. A rolling limit opens and shuts, so it can fake the first answer. But
    having just refused, it won't take three in a row.
    """

    def __init__(self, refused: Verdicts, controls: list[str]) -> None:
        self.question = controls
        """The addresses to name next. Empty when there is no more to ask."""
        self.passed: list[str] = []
        self.refused_controls: Verdicts = {}
        self.bad_addresses: set[str] = set()
        """Those for which the answers are a second witness."""
        self._refused = refused
        self._to_confirm: list[str] = []

    def hear(self, answers: list[Verdict | None]) -> None:
        """For each address of the question, its refusal or None."""
        if self.passed:
            if not any(answers[-CONTROLS:]):
                again = zip(self.question[:-CONTROLS], answers, strict=False)
                self.bad_addresses |= {who for who, each in again if each and each.codes == self._refused[who].codes}
        else:
            self.refused_controls = {who: each for who, each in zip(self.question, answers, strict=True) if each}
            self.passed = [address for address in self.question if address not in self.refused_controls]
            self._to_confirm = list(filter(self._may_be_bad, self._refused)) if self.passed else []
        some, self._to_confirm = self._to_confirm[:MAX_REFUSALS], self._to_confirm[MAX_REFUSALS:]
        self.question = some + (self.passed * CONTROLS)[:CONTROLS] if some else []

    def _may_be_bad(self, address: str) -> bool:
        """A relay whose DNS is broken takes its own domain, and calls all others unknown, those of controls too."""
        verdict = self._refused[address]
        a_control_got_the_same = any(each.codes == verdict.codes for each in self.refused_controls.values())
        is_the_mailbox = verdict.codes.endswith(" 5.1.1") or domain_of(address) in map(domain_of, self.passed)
        return verdict.meaning is Meaning.BAD_ADDRESS and (is_the_mailbox or not a_control_got_the_same)


def needs_control(verdict: Verdict) -> bool:
    if verdict.stage is Stage.MAIL:  # with pipelining, a relay that fails at RCPT may lose its answer to MAIL too
        return verdict.meaning in (Meaning.DROPPED, Meaning.TIMEOUT)
    return verdict.stage is Stage.RCPT and verdict.is_failure
