"""The least Django project that can hold a mail queue."""

from urllib.parse import urlsplit

import django
from django.conf import settings

from benchmarks.peers import DATABASE_URL, SINK_PORT


def set_up(app: str, **extra: object) -> None:
    url = urlsplit(DATABASE_URL)
    database = {"NAME": url.path[1:], "USER": url.username, "PASSWORD": url.password, "HOST": url.hostname}
    settings.configure(
        INSTALLED_APPS=[app],
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "PORT": url.port, **database}},
        EMAIL_HOST="127.0.0.1",
        EMAIL_PORT=SINK_PORT,
        **extra,
    )
    django.setup()
