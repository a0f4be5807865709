"""django-mailer: a process for each connection, sharing the queue through its row locks."""

import multiprocessing
from typing import Any

from django.core.mail import EmailMultiAlternatives, get_connection
from django.core.management import call_command

from benchmarks import workload
from benchmarks.peers import REAL, django_project, main


class KeptOpen(django_project.Backend):
    """Left to itself, django-mailer connects anew for each mail."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.open()


def fill(count: int) -> None:
    call_command("migrate")
    get_connection("mailer.backend.DbBackend").send_messages(
        [
            EmailMultiAlternatives(
                mail["subject"], mail["text"], workload.SENDER, [mail["to"]], alternatives=[(mail["html"], "text/html")]
            )
            for mail in workload.mails(count, to_render=REAL)
        ]
    )


def work() -> None:
    from mailer.engine import send_loop

    for _ in range(workload.CONNECTIONS):
        multiprocessing.get_context("fork").Process(target=send_loop).start()


django_project.set_up(
    "mailer", MAILER_USE_FILE_LOCK=False, MAILER_EMPTY_QUEUE_SLEEP=1, MAILER_EMAIL_BACKEND="__main__.KeptOpen"
)
main(fill, work)
