"""The life of a rank that is a process, and the messages that it sends."""

import multiprocessing.spawn
import os
import pickle
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from warpwire import _core
from warpwire._communicator import Communicator
from warpwire._errors import InvalidArgument
from warpwire._spawn.job import GRACE_SECONDS, Failure, Job, Success

is_loading = False
"""Whether this process is a rank that is importing the main module."""


def _encode(outcome: Success | Failure) -> bytes:
    """A result or an exception is pickled apart, so that the rest can be read even if it cannot."""
    if isinstance(outcome, Success):
        return pickle.dumps((None, pickle.dumps(outcome.result)))
    try:
        error = pickle.dumps(outcome.error)
    except Exception:
        error = pickle.dumps(None)
    return pickle.dumps((outcome.story, error))


def decode(rank: int, message: bytes) -> Success | Failure:
    story, pickled = pickle.loads(message)
    try:
        value = pickle.loads(pickled)
    except Exception as error:
        return Failure(rank, story or f"returned what cannot be unpickled: {error!r}")
    return Success(rank, value) if story is None else Failure(rank, story, value)


def _load(connection: Connection, setting: dict[str, object]) -> Job:
    global is_loading
    work = connection.recv_bytes()
    is_loading = True
    try:
        multiprocessing.spawn.prepare(setting)
        job: Job = pickle.loads(work)
    except (AttributeError, ImportError, FileNotFoundError) as error:
        raise InvalidArgument(
            f"a new process cannot load fn or args: {error}. Define them at the top of a file that can be imported: "
            "not in a notebook, standard input or a package's __main__.py, nor under "
            '`if __name__ == "__main__":`. Or pass threads=True.'
        ) from error
    finally:
        is_loading = False
    return job


def _exit_with_parent(connection: Connection, done: threading.Event, communicators: list[Communicator]) -> None:
    """The parent closes its end when another rank has failed, and so does its death."""
    connection.poll(None)
    if done.is_set():
        return
    try:
        for comm in communicators:
            comm.close()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(1)


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    communicators: list[Communicator] = []
    done = threading.Event()
    rank = -1
    try:
        rank, parent, setting = pickle.loads(connection.recv_bytes())
        _core.exit_after_parent(parent, GRACE_SECONDS)
        job = _load(connection, setting)
        connection.send_bytes(_encode(Success(rank, None)))
        connection.recv_bytes()
        threading.Thread(target=_exit_with_parent, args=(connection, done, communicators), daemon=True).start()
        communicators.append(job.connect(rank))
        message = _encode(Success(rank, job.run(communicators[0])))
    except BaseException as error:
        message = _encode(Failure.of(rank, error))
    done.set()
    # The report goes first, so that it is there before those of the peers that notice this rank leave.
    with suppress(ConnectionError):
        connection.send_bytes(message)
    for comm in communicators:
        comm.close()
