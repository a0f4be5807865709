"""How a row names its template and its locale. Neither can be a path out of the templates' folder."""

import functools
import re

from notifyd.mail.content import InvalidMail
from notifyd.model.text import excerpt

_NAME = re.compile(r"\w[\w .-]{0,99}(/\w[\w .-]{0,99}){0,9}")
# A POSIX locale may end in an encoding or a modifier, as de_DE.UTF-8 does.
_LOCALE = re.compile(r"([a-z]{2,3}(?:[-_][a-z0-9]{1,8}){0,6})(?:[.@][\w.@-]{1,30})?", re.ASCII)


def check_template_and_locale(template: str, locale: str | None) -> None:
    if not is_a_name(template.strip()):
        raise InvalidMail(f"template: '{excerpt(template, 80)}' is not a name such as reset or orders/shipped")
    if locale and locale.strip() and not _LOCALE.fullmatch(locale.strip().lower()):
        raise InvalidMail(f"locale: '{excerpt(locale, 80)}' is not a locale such as de or pt-BR")


def is_a_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


@functools.lru_cache(maxsize=500)
def fallbacks(locale: str) -> tuple[str, ...]:
    """`pt_BR` gives pt-br and pt. What is no locale gives nothing."""
    found = _LOCALE.fullmatch(locale.strip().lower())
    parts = re.split("[-_]", found[1]) if found else []
    return tuple("-".join(parts[:length]) for length in range(len(parts), 0, -1))
