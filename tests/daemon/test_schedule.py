import threading

from notifyd.daemon.schedule import Job, Schedule
from tests.support.waiting import until


def test_ticks_during_a_long_run_make_one_late_run_and_no_overlap(gate):
    threads, ticks = [], []
    slow = Job("slow", 0.01, lambda: threads.append(threading.current_thread()) or gate.hold())
    schedule = Schedule([slow, Job("other", 0.01, lambda: ticks.append(1))])
    schedule.start()
    until(lambda: len(ticks) > 10)
    assert threads == [slow]
    gate.open()
    until(lambda: len(threads) > 1)
    schedule.stop()
    assert set(threads) == {slow}


def test_a_wake_up_during_a_run_is_not_lost(gate):
    job = Job("job", 3600, gate.hold)
    job.start()
    gate.wait_for(1)
    job.wake()
    gate.open()
    gate.wait_for(2)
    job.stop()
    job.join()
    assert gate.arrivals == 2
