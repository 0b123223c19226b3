"""Keep a forked child from using or closing its parent's connections.

Closing a libcurl handle writes a TLS close_notify to its sockets, which the parent still uses.
A child therefore never releases the handles that it inherits, even at exit.
"""

import atexit
import os
from collections.abc import Callable
from weakref import WeakSet
lazy import ctypes


class ConnectionOwner:
    """An object that owns libcurl connections. It must not touch them once `is_inherited`."""

    def __init__(self) -> None:
        self.is_inherited = False
        _owners.add(self)


_owners: WeakSet[ConnectionOwner] = WeakSet()
_inherited_owners: list[ConnectionOwner] = []


def call_after_fork(callback: Callable[[], object]) -> None:
    """Call `callback` in each forked child, on platforms that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def _mark_inherited() -> None:
    for owner in _owners:
        owner.is_inherited = True
        _inherited_owners.append(owner)
    _owners.clear()


@atexit.register
def _leak_inherited() -> None:
    if _inherited_owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_inherited_owners))


call_after_fork(_mark_inherited)
