"""Runs notifyd with bugs: building a mail raises if its subject is "break", and never ends if it is "wedge"."""

import threading

from notifyd import pulse
from notifyd.cli import main
from notifyd.mail.compose import Composer

compose = Composer.compose


def buggy_compose(self, content, **options):
    if content.subject == "break":
        raise KeyError(content.body_text)
    if content.subject == "wedge":
        pulse.PATIENCE = 0.5
        pulse.beat()
        pulse.PATIENCE = 120
        threading.Event().wait()
    return compose(self, content, **options)


Composer.compose = buggy_compose
main()
