"""Which settings a reload can't change. Pure."""

from notifyd.config.settings import Settings

_NEED_A_RESTART = ("database.url", "database.listen_url", "processor.wake_on_insert", "metrics.listen", "feedback.imap")


def reloaded(running: Settings, wanted: Settings) -> tuple[Settings, list[str]]:
    """The settings to go on with, and the keys whose change has to wait for a restart."""
    waiting = []
    for name in _NEED_A_RESTART:
        table, key = name.split(".")
        value = getattr(getattr(running, table), key)
        if value != getattr(getattr(wanted, table), key):
            waiting.append(name)
            wanted = wanted.model_copy(update={table: getattr(wanted, table).model_copy(update={key: value})})
    return wanted, waiting
