"""Why mail waits, in the words that `status`, `show`, `check` and `send` share."""

from notifyd.cli.output import moment
from notifyd.store.reports import Report


def holdups_in_words(route: str, holdups: Report) -> dict[str, str]:
    """By kind, the most decisive first."""
    words = {}
    if since := holdups["paused_since"]:
        words["paused"] = f"the route {route} is paused since {moment(since)}"
    if not holdups["has_daemon"]:
        words["no daemon"] = f"no daemon has the route {route}"
    if reached := holdups["limit_reached"]:
        limit = f"its limit of {reached['limit']}"
        words["limit reached"] = f"relay {reached['relay']} has reached {limit}, until {moment(reached['until'])}"
    if outages := holdups["relays_down"]:
        words["relay down"] = "; ".join(
            f"relay {each['relay']} is down since {moment(each['since'])}: {each['reason']}" for each in outages
        )
    return words


def refusal_in_words(refusal: Report) -> str:
    return f"it can't be {refusal['step']}: {refusal['error']}"
