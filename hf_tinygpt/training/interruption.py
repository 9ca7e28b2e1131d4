"""Ctrl-C, SIGTERM and a closed terminal wait until the run is saved."""

import signal
import threading
from typing import Any, Self

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Interruption:
    """Holds a signal back for the length of its `with` block, and then lets it take its usual course."""

    def __init__(self, wanted: bool) -> None:
        # Only the main thread may handle signals.
        self.wanted = wanted and threading.current_thread() is threading.main_thread()
        self.received: int | None = None
        self.impatience = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in SIGNALS if self.wanted else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._receive)
        return self

    def _receive(self, number: int, frame: Any) -> None:
        # A launcher passes on a Ctrl-C that its processes have already had, so only a third means "now".
        self.received, self.impatience = number, self.impatience + 1
        if self.impatience > 2 and number == signal.SIGINT:
            raise KeyboardInterrupt

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.received is not None and kind is None:
            signal.raise_signal(self.received)
