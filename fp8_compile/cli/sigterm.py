"""Doing one last thing at SIGTERM, in a program that leaves that signal to end it."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

_MOST_SECONDS = 20  # for the last thing, which may wait for a GPU that hangs


class _Handler(int):
    """A handler that `signal.getsignal` reports as SIG_DFL, since it is an int equal to that.

    Programs ask before they set their own. Some leave a handler that they find in place, and
    Lightning calls it, which would end the process ahead of Lightning's clean stop.
    """

    action: Callable[[], None]

    def __int__(self) -> NoReturn:
        raise TypeError  # or `signal.signal` would install SIG_DFL itself

    def __call__(self, *signal_and_frame: Any) -> None:
        try:
            worker = threading.Thread(target=self.action, daemon=True)
            worker.start()
            worker.join(_MOST_SECONDS)
        finally:
            # This works in any thread, unlike `signal.signal`.
            ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)
            signal.raise_signal(signal.SIGTERM)


def before_termination(action: Callable[[], None]) -> None:
    """Call `action` at SIGTERM and then die of it, unless the program has or sets a handler.

    `action` may be called from two threads at once. Only the main thread can ask for this.
    """
    if not _may_set_handler():
        return
    handler = _Handler(signal.SIG_DFL)
    handler.action = action
    signal.signal(signal.SIGTERM, handler)

    # Python runs no handler while the main thread waits in a collective, so a thread listens too.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    _set_wakeup_fd(writer, in_place_of=-1)

    def listen() -> None:
        while number := os.read(reader, 1):
            if number[0] == signal.SIGTERM and _is_left_to_us():
                handler()

    def forget() -> None:
        _set_wakeup_fd(-1, in_place_of=writer)
        if _is_left_to_us():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    threading.Thread(target=listen, name="fp8-compile SIGTERM", daemon=True).start()
    os.register_at_fork(after_in_child=forget)


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """For a process that is ending anyway, and doing its last thing already."""
    with contextlib.ExitStack() as afterwards:
        if _may_set_handler():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            afterwards.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield


def _may_set_handler() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return os.name == "posix" and is_main and _is_left_to_us()


def _is_left_to_us() -> bool:
    return signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def _set_wakeup_fd(descriptor: int, in_place_of: int) -> None:
    """Any other stays: it is an event loop's."""
    if (found := signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)) != in_place_of:
        signal.set_wakeup_fd(found)
