"""Points in a stream, for calls that overlap with other work. On the CPU a call is over when it returns."""

from collections.abc import Callable, Sequence

import torch


def is_capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


class EventHandle:
    """The work that has been queued on the current stream so far."""

    def __init__(self) -> None:
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        if self._stream is not None:
            self._event, self._captured = self._stream.record_event(), torch.cuda.is_current_stream_capturing()

    def current_stream_wait(self) -> None:
        """Later work on the current stream waits for it."""
        if self._stream is None:
            return
        # A capture cannot be tied to an event outside it, nor the reverse. It starts on an idle GPU and ends joined.
        # For one inside, the current stream cannot tell, as this wait may be what brings it into the capture.
        if is_capturing(self._stream) if self._captured else not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """The end of an asynchronous call. As a context manager, it is waited for at the end of the block.

    Attributes:
        event: None if the call was not asynchronous.
        extra_tensors: Kept alive for as long as this is.
    """

    def __init__(self, event: EventHandle | None = None, extra_tensors: Sequence[torch.Tensor] | None = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self.hook_after_wait: Callable[[], object] | None = None
        self._release_at_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        """Later work on the current stream waits for the call. `release_handle` then lets go of event and tensors."""
        if self.event is not None:
            self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = self.extra_tensors = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        """The next wait ends by calling it."""
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._release_at_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *error: object) -> None:
        release, self._release_at_exit = self._release_at_exit, False
        self.current_stream_wait(release)
