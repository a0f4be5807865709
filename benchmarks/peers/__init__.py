"""Each `with_` module is a program for the peers' own environment: `fill COUNT` queues mail, `work` sends it.

As it comes, a peer is set up as its documentation shows, with eight connections. Tuned, it has the fastest
set-up that we found.
"""

import os
import sys
from collections.abc import Callable

DATABASE_URL = os.environ["DATABASE_URL"]
TUNED = os.environ["TUNED"] == "1"
REAL = "REAL" in os.environ
SINK_PORT = int(os.environ["SINK_PORT"])


def main(fill: Callable[[int], object], work: Callable[[], object]) -> None:
    if sys.argv[1] == "fill":
        fill(int(sys.argv[2]))
    else:
        work()
