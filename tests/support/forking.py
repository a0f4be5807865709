"""Runs the `notifyd` command in a fork of a process that has done the imports, which saves a second each time."""

import atexit
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "tests.support.warm"])
# Starting one process polls the others, and only one reader gets an exit code.
_LOCK = threading.Lock()


class Forked:
    """As much of `subprocess.Popen` as the tests use. The streams are paths."""

    def __init__(self, arguments, env, *, stdin=os.devnull, stdout=os.devnull, stderr):
        self.args = ["notifyd", *map(str, arguments)]
        self._process = _CONTEXT.Process(target=_run, args=(self.args, env, (stdin, stdout, stderr)))
        with _LOCK:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _LOCK:
            return self._process.exitcode

    def wait(self, timeout):
        if self.poll() is None and not multiprocessing.connection.wait([self._process.sentinel], timeout):
            self.send_signal(signal.SIGKILL)
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def _run(arguments, env, streams):
    from notifyd.cli import main

    for number, path in enumerate(streams):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT if number else os.O_RDONLY), number)
    sys.stdin, sys.argv = os.fdopen(0), arguments
    os.environ.clear()
    os.environ.update(env)
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # multiprocessing leaves them out
