"""The least Django project that can hold a mail queue."""

from urllib.parse import urlsplit

import django
from django.conf import settings
from django.core.mail import EmailMessage, EmailMultiAlternatives
from django.core.mail.backends.smtp import EmailBackend

from benchmarks.peers import DATABASE_URL, REAL, SINK_PORT
from benchmarks.peers.rendering import rendered


class Backend(EmailBackend):
    def send_messages(self, email_messages: list[EmailMessage]) -> int:
        for message in email_messages if REAL else ():
            message.subject, message.body, html = rendered(message.body)
            message.__class__ = EmailMultiAlternatives
            message.alternatives = []
            message.attach_alternative(html, "text/html")
        return super().send_messages(email_messages)


def set_up(app: str, **extra: object) -> None:
    url = urlsplit(DATABASE_URL)
    database = {"NAME": url.path[1:], "USER": url.username, "PASSWORD": url.password, "HOST": url.hostname}
    settings.configure(
        INSTALLED_APPS=[app],
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "PORT": url.port, **database}},
        EMAIL_HOST="127.0.0.1",
        EMAIL_PORT=SINK_PORT,
        EMAIL_USE_TLS=REAL,
        EMAIL_BACKEND=f"{__name__}.Backend",
        **extra,
    )
    django.setup()
