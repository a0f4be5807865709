"""django-post_office, with a thread for each connection."""

import os
import time
from pathlib import Path

from django.core.management import call_command

from benchmarks import workload
from benchmarks.peers import REAL, TUNED, django_project, main

PROCESSES, BATCH_SIZE = (2, 1000) if TUNED else (1, 100)


def fill(count: int) -> None:
    from post_office.mail import send_many

    call_command("migrate")
    send_many(
        [
            {
                "sender": workload.SENDER,
                "recipients": [mail["to"]],
                "subject": mail["subject"],
                "message": mail["text"],
                "html_message": mail["html"],
            }
            for mail in workload.mails(count, to_render=REAL)
        ]
    )


def work() -> None:
    while True:
        # A lock file of its own, so that a killed worker's doesn't hold up the next.
        call_command("send_queued_mail", processes=PROCESSES, lockfile=f"{Path.cwd()}/lock{os.getpid()}")
        time.sleep(1)


django_project.set_up(
    "post_office",
    POST_OFFICE={
        "BACKENDS": {"default": "benchmarks.peers.django_project.Backend"},
        "BATCH_SIZE": BATCH_SIZE,
        "THREADS_PER_PROCESS": workload.CONNECTIONS // PROCESSES,
    },
)
main(fill, work)
