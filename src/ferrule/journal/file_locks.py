"""Byte-range locks that belong to a file descriptor, not to the process.

A process loses all its classic POSIX locks on a file when it closes any descriptor of that file,
for example after a backup. Open file description (OFD) locks and Windows locks are not affected.
The system releases both kinds when the process dies.
"""

import os
import struct
import sys
from typing import Literal

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

type LockMode = Literal["shared", "exclusive", "unlocked"]


def set_lock(descriptor: int, offset: int, mode: LockMode) -> bool:
    """Set the lock on the byte at `offset`. Return False if it conflicts with another lock."""
    try:
        if sys.platform == "win32":
            os.lseek(descriptor, offset, os.SEEK_SET)
            msvcrt.locking(
                descriptor, msvcrt.LK_UNLCK if mode == "unlocked" else msvcrt.LK_NBLCK, 1
            )
        else:
            fcntl.fcntl(descriptor, _SET_LOCK_COMMAND, _pack_flock(_LOCK_TYPES[mode], offset))
    except BlockingIOError, PermissionError:
        return False
    return True


if sys.platform != "win32":
    _LOCK_TYPES = {"shared": fcntl.F_RDLCK, "exclusive": fcntl.F_WRLCK, "unlocked": fcntl.F_UNLCK}
    # Python exposes the constant on macOS only if it was built with a recent SDK.
    _SET_LOCK_COMMAND = 90 if sys.platform == "darwin" else fcntl.F_OFD_SETLK

    def _pack_flock(lock_type: int, offset: int) -> bytes:
        """Return a `struct flock` for one byte."""
        if sys.platform == "darwin":
            return struct.pack("qqihh", offset, 1, 0, lock_type, os.SEEK_SET)
        return struct.pack("hhqqi4x", lock_type, os.SEEK_SET, offset, 1, 0)
