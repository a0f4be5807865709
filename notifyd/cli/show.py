"""show: one row's story."""

import json as jsonlib
from base64 import b64encode
from typing import Annotated

import typer

from notifyd.cli import output
from notifyd.cli.common import ConfigOption, Failure, JsonOption, open_database, row_id
from notifyd.cli.output import moment
from notifyd.cli.wording import holdups_in_words, refusal_in_words
from notifyd.holdups import Holdups
from notifyd.store import refusals, reports
from notifyd.store.reports import Report

_TEXTS = (*reports.HEAD_COLUMNS, "route", "message_id", "idempotency_key", "last_error")
_TIMES = (
    "created_at",
    "send_after",
    "expires_at",
    "handed_over_at",
    "finished_at",
    "archived_at",
    "purged_at",
)
_NUMBERS = ("priority", "uncertain_attempts", "retry_of", "retried_as", "merged_into")


def show(
    id: Annotated[int, typer.Argument(parser=row_id, metavar="ID", help="The row, queued or archived.")],
    body: Annotated[bool, typer.Option("--body", help="Include the bodies, headers and attachments.")] = False,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """One row's story: every try, and why it is waiting."""
    settings, database = open_database(config)
    if not (story := reports.story(database, id)):
        raise Failure(f"no row has the id {id}")
    story["refused"] = next(map(refusal_in_words, refusals.current(database, id)), None)
    if waiting := story["waiting"]:
        story["waiting"] = {
            "reason": story["refused"] or _why(story, Holdups(database, settings).of(story["route"])),
            "until": waiting["until"],
        }
    bodies = reports.bodies(database, id) if body else {}
    if json:
        output.as_json(story | bodies | ({"raw": b64encode(bodies["raw"]).decode()} if bodies.get("raw") else {}))
    else:
        _print_story(story)
        _print_bodies(bodies)


def _why(story: Report, holdups: Report) -> str:
    state = story["waiting"]
    until = moment(state["until"])
    if state["claimed"] and not state["lease_ends_at"]:
        return "the daemon that claimed it has gone; the next one to run takes it over"
    if state["handed_over"]:
        return "handed over, and the relay has yet to answer"
    if state["claimed"]:
        return "a daemon is sending it now"
    if state["overdue"] or not story["retries_left"]:
        return "it is out of time or tries, and the janitor will end it"
    reasons = list(holdups_in_words(story["route"], holdups).values())
    if state["collecting"] and not state["due"]:
        own = f"it waits for a digest, which goes when its first row is due, and by {until}"
    elif state["scheduled"]:
        own = f"scheduled by send_after, until {until}"
    elif not state["due"]:
        own = f"the last try failed, and the next is at {until}"
    else:
        own = f"due since {until}"
        reasons = reasons or ["if that is long ago, there is a backlog or no daemon is running"]
    return "; ".join([own, *reasons])


def _print_story(story: Report) -> None:
    facts = [("id", story["id"]), ("status", story["status"])]
    if story["waiting"]:
        facts += [("waiting", story["waiting"]["reason"]), ("retries_left", story["retries_left"])]
    else:
        facts.append(("refused", story["refused"]))
    facts += [(name, story[name]) for name in _TEXTS]
    facts += [(name, moment(story[name])) for name in _TIMES]
    facts += [(name, story[name]) for name in _NUMBERS]
    if merged := story["merged_rows"]:
        more = story["merged_count"] - len(merged)
        facts.append(("digest of rows", ", ".join(map(str, merged)) + (f" and {more} more" if more else "")))
    facts.append(("metadata", story["metadata"] and jsonlib.dumps(story["metadata"], ensure_ascii=False)))
    output.table(fact for fact in facts if fact[1])

    if story["attempts"]:
        output.line()
        tries = [[moment(each.get("at")), *map(each.get, ("relay", "outcome", "reply"))] for each in story["attempts"]]
        output.table(tries, header=["try", "relay", "outcome", "reply"])
    if story["recipient_status"]:
        output.line()
        people = [
            [
                address,
                each["status"] + (", may have it" if each.get("may_have_it") else ""),
                each.get("reply"),
            ]
            for address, each in story["recipient_status"].items()
        ]
        output.table(people, header=["address", "status", "reply"])


def _print_bodies(bodies: Report) -> None:
    for name, value in bodies.items():
        if value is None:
            continue
        output.line()
        output.line(f"--- {name}")
        if isinstance(value, bytes):
            output.block(value.decode(errors="backslashreplace"))
        elif name.startswith("body_"):
            output.block(value)
        else:
            entries = value if isinstance(value, list) else [value]
            output.block("\n".join(jsonlib.dumps(_without_content(each), ensure_ascii=False) for each in entries))


def _without_content(entry: object) -> object:
    if isinstance(entry, dict) and isinstance(content := entry.get("content_base64"), str):
        return entry | {"content_base64": f"({len(content):,} characters)"}
    return entry
