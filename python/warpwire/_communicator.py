import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from warpwire import _collectives, _core, _handoff, _network
from warpwire._arguments import failing_together, integer, naming, path_named, refusal, seconds, stream_handle, text
from warpwire._arrays import Array, Libraries
from warpwire._errors import InvalidArgument
from warpwire._network import NetworkOptions
from warpwire._window import Window


def unique_id(*, interface: str | None = None) -> bytes:
    """Where ranks meet, and the secret that lets them in. Rank 0 makes it, and passes it on by any means.

    Args:
        interface: Where rank 0 listens. By default WARPWIRE_INTERFACE, or else the first that is up, loopback last.
    """
    with naming("unique_id"):
        name = "" if interface is None else text("interface", interface)
    return _core.unique_id(name)


def _options(
    backend: str, device: int | None, node: str | None, timeout: float, network: NetworkOptions | None
) -> _core.Options:
    with naming("Communicator"):
        return _core.Options(
            text("backend", backend),
            None if device is None else integer("device", device),
            "" if node is None else text("node", node),
            seconds("timeout", timeout),
            _network.checked(network),
        )


def _id_bytes(unique_id: bytes) -> bytes:
    if not isinstance(unique_id, bytes | bytearray | memoryview):
        raise InvalidArgument(f"the unique id is a {type(unique_id).__name__}, but unique_id() makes bytes.")
    return bytes(unique_id)


class Communicator:
    """A group of ranks and all that they share.

    Creating it is collective. Every rank makes the collective calls, in the same order, and they succeed on all ranks
    or raise on all. One thread at a time may use a communicator and what was made from it; any may call `check` and
    `close`. Calls that wait release the GIL and end on Ctrl-C, which fails the communicator.

    Args:
        unique_id: What `unique_id()` gave rank 0.
        backend: "cpu", "cuda", "hip", or "auto" for a GPU if there is one.
        device: The GPU's number in this process. By default the thread's current GPU if it has one; otherwise a
            host's ranks are dealt round its GPUs.
        node: A label that overrides the host's identity. Ranks with different labels share no memory.
        timeout: Seconds. It bounds every wait, on the host and in kernels.
        network: Which cards and connections the network path uses.
    """

    def __init__(
        self,
        unique_id: bytes,
        rank: int,
        size: int,
        *,
        backend: str = "auto",
        device: int | None = None,
        node: str | None = None,
        timeout: float = 60.0,
        network: NetworkOptions | None = None,
    ) -> None:
        options = _options(backend, device, node, timeout, network)
        with naming("Communicator"):
            place = _id_bytes(unique_id), integer("rank", rank), integer("size", size)
        self._adopt(_core.connect(*place, options))

    def _adopt(self, core: _core.Rank) -> "Communicator":
        self._core = core
        self._libraries = Libraries(core)
        self._copy_on_device: _core.Memory | None = None
        return self

    @classmethod
    def from_env(
        cls,
        *,
        backend: str = "auto",
        device: int | None = None,
        node: str | None = None,
        timeout: float = 60.0,
        network: NetworkOptions | None = None,
    ) -> "Communicator":
        """For a process started by torchrun, mpirun, srun or `warpwire run`. Collective."""
        return cls.__new__(cls)._adopt(_core.connect_from_env(_options(backend, device, node, timeout, network)))

    @classmethod
    def from_torch(
        cls,
        group: Any = None,
        *,
        backend: str = "auto",
        device: int | None = None,
        node: str | None = None,
        timeout: float = 60.0,
        network: NetworkOptions | None = None,
    ) -> "Communicator":
        """With the ranks of a torch process group, by default the whole job's. Collective over that group."""
        options = _options(backend, device, node, timeout, network)
        return cls.__new__(cls)._adopt(_core.connect(*_handoff.through_torch(group, options), options))

    @classmethod
    def from_mpi(
        cls,
        comm: Any,
        *,
        backend: str = "auto",
        device: int | None = None,
        node: str | None = None,
        timeout: float = 60.0,
        network: NetworkOptions | None = None,
    ) -> "Communicator":
        """With the ranks of an mpi4py communicator. Collective over that."""
        options = _options(backend, device, node, timeout, network)
        return cls.__new__(cls)._adopt(_core.connect(*_handoff.through_mpi(comm, options), options))

    @classmethod
    def replace(
        cls,
        unique_id: bytes,
        rank: int,
        size: int,
        *,
        backend: str = "auto",
        device: int | None = None,
        node: str | None = None,
        timeout: float = 60.0,
        network: NetworkOptions | None = None,
    ) -> "Communicator":
        """Takes the place of a lost rank, while the others are in `admit` with an id that was made on this host.

        It is alone until it calls `recover`. Before that it makes the windows and exchanges that the others have open,
        in their order.
        """
        options = _options(backend, device, node, timeout, network)
        with naming("replace"):
            place = _id_bytes(unique_id), integer("rank", rank), integer("size", size)
        return cls.__new__(cls)._adopt(_core.replace(*place, options))

    @property
    def rank(self) -> int:
        """This rank's number, from 0."""
        return self._core.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._core.size

    @property
    def backend(self) -> str:
        """What "auto" chose, or what was asked for."""
        return self._core.backend

    @property
    def device(self) -> int:
        """The GPU's number in this process, or 0 on the CPU."""
        return self._core.device

    @property
    def fp8_dtype(self) -> str:
        """What an exchange quantises to: "fp8_e4m3fnuz" on gfx942, and else "fp8_e4m3"."""
        return self._core.fp8_dtype

    @property
    def local_ranks(self) -> list[int]:
        """The ranks of this node, this one included, in rising order."""
        return self._core.local_ranks

    @property
    def nodes(self) -> list[list[int]]:
        """The ranks of each node. Nodes are in the order of their lowest ranks."""
        return self._core.nodes

    @property
    def active_ranks(self) -> list[int]:
        """Those that are neither lost nor excluded. An exchange skips the slots of the others' experts."""
        return self._core.active_ranks

    def barrier(self) -> None:
        """Waits for this rank's work as `synchronize()` does, then for every rank to have done so."""
        self._core.barrier(self._current_streams())
        self._libraries.work_is_done()

    def split(self, color: int, key: int = 0) -> "Communicator":
        """Ranks of one colour get a communicator of their own, ordered by key, then by rank. Collective."""
        with failing_together(self._core, "split"):
            order = integer("color", color), integer("key", key)
        return Communicator.__new__(Communicator)._adopt(self._core.split(*order))

    def synchronize(self, stream: Any = None) -> None:
        """Waits for the work on `stream`, then calls `check`.

        With no stream, it waits for all that this rank has queued, and for torch's and CuPy's current streams.
        """
        if stream is None:
            self._core.synchronize_all(self._current_streams())
            self._libraries.work_is_done()
            return
        with naming("synchronize"):
            handle = stream_handle(stream)
        self._core.synchronize(handle)

    def check(self) -> None:
        """Raises the error that a kernel or a peer has recorded, if any, without waiting. It stays until `recover`."""
        self._core.check()

    def recover(self) -> list[int]:
        """Ends an error, and returns the ranks that were lost. Collective over those that are left.

        Like `exclude` and `admit`, it first waits for this rank's work as `synchronize()` does. Graphs stay valid,
        while what earlier dispatches returned does not. Signals start again from 0. docs/failures.md has the rest.

        Raises:
            PeerError: For good, on a rank that the others have given up or that is cut off from most of them.
        """
        return self._core.recover(self._current_streams())

    def exclude(self, rank: int, excluded: bool = True) -> None:
        """Makes a live rank inactive, or active again. Collective over that rank and those that are not excluded."""
        with naming("exclude"):
            rank = integer("rank", rank)
        self._core.exclude(rank, bool(excluded), self._current_streams())

    def admit(self, unique_id: bytes, rank: int) -> list[int]:
        """Takes in the process that calls `replace` with this id, and returns the ranks lost meanwhile. Collective."""
        with failing_together(self._core, "admit"):
            arguments = _id_bytes(unique_id), integer("rank", rank)
        return self._core.admit(*arguments, self._current_streams())

    def allocate(self, nbytes: int) -> Window:
        """A zero-filled window of `nbytes` on each rank. Collective."""
        with failing_together(self._core, "allocate"):
            nbytes = integer("nbytes", nbytes, 0, 2**64 - 1)
        return Window(self._core.allocate(nbytes), self._core, self._libraries)

    def register(self, array: Array) -> Window:
        """A window over exactly the bytes of a contiguous array, as many on each rank. Collective.

        The array may lie anywhere in one shareable allocation: a window, a block of `warpwire.torch.memory_pool`, or
        on CUDA memory from cuMemCreate with a file-descriptor handle, as that of torch's `symm_mem.empty` is. The
        window and its views keep the array alive.
        """
        with failing_together(self._core, "register"):
            library = self._libraries[type(array)]
            address, shape, element = library.read("the array", array, library.begin_call(None), True)
        window = self._core.register(address, math.prod(shape) * element.nbytes)
        return Window(window, self._core, self._libraries, array)

    def put(
        self,
        window: Window,
        peer: int,
        src: Array,
        offset: int = 0,
        *,
        path: str = "auto",
        signal: int | None = None,
        stream: Any = None,
    ) -> None:
        """Copies `src`, a view of a local window, to byte `offset` of the peer's part of `window`. Stream-ordered.

        Args:
            path: "direct" for a kernel's stores, "copy_engine" for no SM, "network", or "auto": direct within a node,
                and else the network.
            signal: A slot that grows by 1 at the peer once the data is there.
        """
        with self._telling_peers("put"):
            arguments, handle = self._transfer(window, peer, "src", src, offset, path, stream)
            slot = None if signal is None else integer("signal", signal)
        self._core.put(*arguments, slot, handle)

    def get(
        self, window: Window, peer: int, dst: Array, offset: int = 0, *, path: str = "auto", stream: Any = None
    ) -> None:
        """Fills `dst`, a view of a local window, from byte `offset` of the peer's part of `window`. Stream-ordered."""
        with self._telling_peers("get"):
            arguments, handle = self._transfer(window, peer, "dst", dst, offset, path, stream)
        self._core.get(*arguments, handle)

    def wait_signal(self, source: int, slot: int, at_least: int, *, stream: Any = None) -> None:
        """Later work on the stream waits until the signals from `source` to this rank's slot add up to `at_least`."""
        with self._telling_peers("wait_signal"):
            arguments = integer("source", source), integer("slot", slot), integer("at_least", at_least, 0, 2**64 - 1)
            handle = self._libraries.named_or_ambient(stream)
        self._core.wait_signal(*arguments, handle)

    def all_reduce(self, x: Array, *, out: Array | None = None, stream: Any = None) -> Array:
        """The sum of all ranks' `x`: `out`, which may be `x`, or a new array of its kind.

        Like the other collectives it is stream-ordered, may be captured, and reads an `x` that lies in a window where
        it is. f32, f16 and bf16 are summed in f32, in rank order, and rounded once. i32 and i64 wrap round.
        Across nodes, each node's sum is made in that way, and then their sum.
        """
        return _collectives.run(self._core, self._libraries, _core.Collective.all_reduce, x, out, "auto", stream)

    def reduce_scatter(self, x: Array, *, out: Array | None = None, stream: Any = None) -> Array:
        """This rank's part of that sum, which is split evenly along the first axis."""
        return _collectives.run(self._core, self._libraries, _core.Collective.reduce_scatter, x, out, "auto", stream)

    def all_gather(self, x: Array, *, out: Array | None = None, path: str = "auto", stream: Any = None) -> Array:
        """All ranks' `x`, joined along the first axis. With `path="copy_engine"` no SM moves the data."""
        return _collectives.run(self._core, self._libraries, _core.Collective.all_gather, x, out, path, stream)

    def all_to_all(self, x: Array, *, out: Array | None = None, path: str = "auto", stream: Any = None) -> Array:
        """Splits `x` evenly along the first axis, sends part r to rank r, and joins the parts that come."""
        return _collectives.run(self._core, self._libraries, _core.Collective.all_to_all, x, out, path, stream)

    def close(self) -> None:
        """Ends this rank's part. Kernels and calls that still wait for a peer give up.

        It waits only for the network to deliver what this rank has sent, for at most 0.8 of the timeout.
        """
        if self._copy_on_device:
            self._libraries.follow_current_streams()
        self._core.close()
        self._copy_on_device = None

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = f"rank {self.rank} of {self.size}, {self.backend}" if self._core.is_open else "closed"
        return f"<warpwire.Communicator: {state}>"

    def _on_device(self) -> _core.Memory:
        """A copy of the handle, for kernels that the library does not launch."""
        self._core.require_open()
        self._copy_on_device = self._copy_on_device or _core.comm_on_device(self._core)
        return self._copy_on_device

    @contextmanager
    def _telling_peers(self, operation: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise refusal(self._core, operation, error) from error.__cause__

    def _transfer(
        self, window: Window, peer: int, name: str, array: Array, offset: int, path: str, stream: Any
    ) -> tuple[tuple[_core.Window, int, int, int, int, _core.Path], int]:
        if not isinstance(window, Window):
            raise InvalidArgument(f"window is a {type(window).__name__}, but must be a Window.")
        library, handle = self._libraries.begin_call(array, stream)
        address, shape, element = library.read(name, array, handle, name == "dst")
        place = (
            integer("peer", peer),
            address,
            math.prod(shape) * element.nbytes,
            integer("offset", offset, 0, 2**64 - 1),
        )
        return (window._core, *place, path_named(path)), handle

    def _current_streams(self) -> list[int]:
        return [library.current_stream() for library in self._libraries.with_streams()]
