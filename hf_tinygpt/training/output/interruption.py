"""Ctrl-C, SIGTERM and a closed terminal wait until the run is saved."""

import contextlib
import ctypes
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Self

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
CTRL_CLOSE_EVENT = 2  # from wincon.h
CLOSING_SECONDS = 5


class Interruption:
    """Holds a signal back for the length of its `with` block, and then lets it take its usual course."""

    def __init__(self, wanted: bool) -> None:
        # Only the main thread may handle signals.
        self.wanted = wanted and threading.current_thread() is threading.main_thread()
        self.received: int | None = None
        self.times_received = 0
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> Self:
        for number in SIGNALS if self.wanted else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._restore.callback(signal.signal, number, signal.signal(number, self._receive))
        if sys.platform == "win32" and self.wanted:
            self._restore.enter_context(self._holding_the_console())
        return self

    if sys.platform == "win32":

        @contextlib.contextmanager
        def _holding_the_console(self) -> Iterator[None]:
            """When its console is closed, Windows ends a process as soon as its handlers return, or after 5 seconds.

            Python's own returns at once, so this one waits, in the thread that Windows starts for it.
            """
            closed, saved = threading.Event(), threading.Event()

            @ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)
            def handler(event: int) -> bool:
                if event == CTRL_CLOSE_EVENT:
                    self.received = signal.SIGBREAK
                    closed.set()
                    saved.wait()
                return event == CTRL_CLOSE_EVENT  # other events go on to Python's handler

            self._handler = handler  # it must outlive its last call
            ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, True)
            try:
                yield
            finally:
                saved.set()
                if closed.is_set():  # Windows now ends the process, and exiting at the same time can deadlock
                    time.sleep(CLOSING_SECONDS)
                ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, False)

    def _receive(self, number: int, frame: Any) -> None:
        # A launcher passes on a Ctrl-C that its processes have already had, so only a third means "now".
        self.received, self.times_received = number, self.times_received + 1
        if self.times_received > 2 and number == signal.SIGINT:
            raise KeyboardInterrupt

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._restore.close()
        if self.received is not None and kind is None:
            signal.raise_signal(self.received)
