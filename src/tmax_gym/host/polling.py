"""Waits for a descriptor, on any system, and past the 1,024 at which `select` stops on Linux."""

import selectors

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def await_readable_or_writable(descriptor: int, timeout: float) -> None:
    with _Selector() as selector:
        selector.register(descriptor, selectors.EVENT_READ | selectors.EVENT_WRITE)
        selector.select(timeout)
