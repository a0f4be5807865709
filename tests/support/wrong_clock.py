"""Usage: wrong_clock.py START STEP ARGUMENTS... Runs notifyd on a clock that starts at START and steps on SIGUSR1."""

import signal
import sys
from datetime import datetime

import time_machine

from notifyd.cli import main

start, step = sys.argv.pop(1), sys.argv.pop(1)
with time_machine.travel(datetime.fromisoformat(start).timestamp()) as clock:
    signal.signal(signal.SIGUSR1, lambda *_: clock.shift(float(step)))
    main()
