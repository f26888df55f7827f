"""Working on a few threads: through many files, or ahead of a consumer."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from .progress import Progress

T = TypeVar("T")
Result = TypeVar("Result")

_MAX_THREADS = 8
_REPORT_SECONDS = 0.1


def for_each(jobs: Sequence[T], work: Callable[[T, Callable[[], None]], None], stage: str, progress: Progress) -> None:
    """Call `work(job, checkpoint)` for every job. `checkpoint` raises once `progress` or another job has.

    `progress` is called on the caller's thread only, also while one long job runs. No thread outlives the call.
    """
    if not jobs:
        return
    pending = iter(jobs)
    lock = threading.Lock()
    stop = threading.Event()
    done = 0

    def checkpoint() -> None:
        if stop.is_set():
            raise CancelledError

    def drain() -> None:
        nonlocal done
        while not stop.is_set():
            with lock:
                job = next(pending, None)
            if job is None:
                return
            work(job, checkpoint)
            with lock:
                done += 1

    progress(stage, 0, len(jobs))
    count = min(_MAX_THREADS, os.cpu_count() or 1, len(jobs))
    with ThreadPoolExecutor(count, "framekiln-data") as pool:
        try:
            running = {pool.submit(drain) for _ in range(count)}
            while running:
                finished, running = wait(running, _REPORT_SECONDS)
                for future in finished:
                    future.result()
                progress(stage, done, len(jobs))
        finally:
            stop.set()


def prefetched(work: Callable[[T], Result], tasks: Iterable[T], ahead: int) -> Generator[Result, None, None]:
    """`map`, in order, with at most `ahead` results waiting. Close it to stop the threads."""
    pool = ThreadPoolExecutor(ahead, thread_name_prefix="framekiln")
    waiting: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            waiting.append(pool.submit(work, task))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
