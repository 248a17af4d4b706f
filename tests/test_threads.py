"""The pool whose threads wait for the network."""

import threading

import pytest

from trackway.threads import DaemonPool


def test_calls_run_side_by_side_up_to_the_limit_and_keep_their_order():
    together = threading.Barrier(3, timeout=30)

    def call(number):
        together.wait()
        return number, threading.current_thread()

    numbers, threads = zip(*DaemonPool(3).map(call, range(9)), strict=True)
    assert numbers == tuple(range(9))
    assert len(set(threads)) == 3 and all(thread.daemon for thread in threads)


def test_shutting_down_cancels_what_is_queued_without_waiting_for_the_rest():
    pool, started, release = DaemonPool(1), threading.Event(), threading.Event()
    running = pool.submit(lambda: started.set() or release.wait(30) / 0)
    queued, cancelled = pool.submit(print), threading.Event()
    queued.add_done_callback(lambda _: cancelled.set())
    started.wait(30)
    pool.shutdown(cancel_futures=True)
    assert running.running()
    release.set()
    with pytest.raises(ZeroDivisionError):
        running.result()
    assert cancelled.wait(30) and queued.cancelled()
