"""Working ahead in threads, in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


def prefetched(work: Callable[[Task], Result], tasks: Iterable[Task], ahead: int) -> Generator[Result, None, None]:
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
