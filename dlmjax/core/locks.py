"""Keeps two processes from writing to one folder. The system frees a lock when its holder dies."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator

import filelock
from upath import UPath

from dlmjax.core.errors import UsageError
from dlmjax.core.paths import is_local

_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


class LockHeld(UsageError):
    """Another process has the lock. The message says which."""


@contextlib.contextmanager
def locked(file: UPath, wait: bool = False) -> Iterator[bool]:
    """Yields whether `file` is locked, which it is unless its file system has no locks.

    On leaving it removes the file, and the folders that it made for it if they are still empty.
    """
    if not is_local(file):
        yield False
        return
    made = [folder for folder in file.parents if not folder.exists()]
    # A soft lock is only a file, which a killed run would leave in the next one's way.
    lock = filelock.FileLock(file.path, blocking=wait, thread_local=False, fallback_to_soft=False)
    try:
        is_locked = _acquire(lock, file)
        try:
            with contextlib.suppress(OSError):  # A full disk must not hide a finished run.
                file.write_text(this_process())
            yield is_locked
        finally:
            with contextlib.suppress(OSError):
                file.unlink()
            lock.release()
    finally:
        with contextlib.suppress(OSError):
            for folder in made:
                os.rmdir(folder.path)


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _acquire(lock: filelock.BaseFileLock, file: UPath, retries: int = 3) -> bool:
    try:
        lock.acquire()
    except (filelock.Timeout, FileNotFoundError) as error:
        if retries and not file.exists():  # The last holder has just removed it, and perhaps its folder.
            return _acquire(lock, file, retries - 1)
        if isinstance(error, FileNotFoundError):
            raise
        raise LockHeld(_holder(file) or "another process") from None
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return False
        if error.errno in _UNWRITABLE:
            cause = error.strerror
            raise UsageError(f"Cannot write to {file.parent} ({cause}). Choose a folder that you can.") from None
        raise
    return True


def _holder(file: UPath) -> str:
    try:
        return file.read_text(errors="replace")[:300]
    except OSError:  # It has just left.
        return ""
