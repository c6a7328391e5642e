"""`deep_ep`'s events and streams in and around a capture, on stand-ins for torch's streams."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import warpwire as ww
from warpwire.compat.deep_ep import EventHandle
from warpwire.compat.deep_ep._link import Link


@pytest.fixture
def streams(monkeypatch):
    """Three, of which the first is current."""
    streams = [mock.Mock(capturing=False) for _ in range(3)]
    current = streams[:1]

    @contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: current[-1])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1].capturing)
    return streams


def test_an_event_is_waited_for_unless_a_capture_has_begun_or_ended_since(streams):
    main, side, _ = streams

    def waits(stream, event):
        stream.reset_mock()
        with torch.cuda.stream(stream):
            event.current_stream_wait()
        return stream.wait_event.called

    before = EventHandle()
    assert waits(side, before)
    main.capturing = True
    inside = EventHandle()
    assert waits(main, inside) and not waits(main, before)
    assert waits(side, inside), "that is how a stream joins a capture"
    main.capturing = False
    assert not waits(side, inside)


def test_captured_calls_follow_each_other_and_fork_only_if_asynchronous(streams):
    main, side, own = streams
    with ww.Communicator(ww.unique_id(), 0, 1, backend="cpu") as comm:
        link = Link(comm, None, 1)
        link.close()
    link.stream = own

    def call(caller, asynchronous=False):
        """The stream that it ran on, and which waited for which."""
        for stream in streams:
            stream.reset_mock()
        with torch.cuda.stream(caller), link.call(asynchronous):
            used = torch.cuda.current_stream()
        return used, {(stream, *each.args) for stream in streams for each in stream.wait_stream.call_args_list}

    assert call(main) == (own, {(own, main), (main, own)})
    main.capturing = side.capturing = True
    assert call(main) == call(main) == (main, set())
    assert call(side) == (side, {(side, main)})
    assert call(main, asynchronous=True) == (own, {(own, main), (own, side)})
    own.capturing = True
    assert call(main) == (main, {(main, own)})
    main.capturing = own.capturing = False
    assert call(side) == (side, set()), "the last call was in an earlier capture"
