"""Asking the run in progress, from any thread, to save, to preview or to finish. It does so after its current step."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import KilnError
from ..limits import one_of

SAVE, PREVIEW, FINISH = ACTIONS = ("save", "preview", "finish")


class Steering:
    """It serves one run at a time, and a request never reaches a later run."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._run_id: str | None = None
        self._has_previews = False
        self._asked: set[str] = set()

    @property
    def run_id(self) -> str | None:
        """`Run.identity` of the run in progress, from before its model loads until it ends."""
        return self._run_id

    def ask(self, run_id: str, action: str) -> None:
        one_of("The action", action, ACTIONS)
        with self._lock:
            if self._run_id is None or run_id != self._run_id:
                raise KilnError("That run is not training now: queue it first.")
            if action == PREVIEW and not self._has_previews:
                raise KilnError("This run has no preview prompts: cancel it, add one and queue it again.")
            self._asked.add(action)

    def pending(self) -> list[str]:
        """What was asked and is not yet begun."""
        with self._lock:
            return sorted(self._asked)

    def take(self) -> list[str]:
        with self._lock:
            asked, self._asked = self._asked, set()
        return sorted(asked)

    @contextmanager
    def serving(self, run_id: str, has_previews: bool) -> Iterator[None]:
        with self._lock:
            self._run_id, self._has_previews = run_id, has_previews
        try:
            yield
        finally:
            with self._lock:
                self._run_id, self._asked = None, set()
