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


@pytest.fixture
def link(streams):
    """Its own stream is the third."""
    with ww.Communicator(ww.unique_id(), 0, 1, backend="cpu") as comm:
        link = Link(comm, None, 1)
        link.close()
    link.stream = streams[2]
    return link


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


def test_captured_calls_follow_each_other_and_fork_only_if_asynchronous(streams, link):
    main, side, own = streams

    def call(caller, asynchronous=False):
        """The stream that it ran on, and which waited for which."""
        for stream in streams:
            stream.reset_mock()
        with torch.cuda.stream(caller), link.call(asynchronous):
            used = torch.cuda.current_stream()
        return used, {(stream, *each.args) for stream in streams for each in stream.wait_stream.call_args_list}

    assert call(main) == (main, {(own, main), (main, own)})
    main.capturing = side.capturing = True
    assert call(main) == call(main) == (main, set())
    assert call(side) == (side, {(side, main)})
    assert call(main, asynchronous=True) == (own, {(own, main), (own, side)})
    own.capturing = True
    assert call(main) == (main, {(main, own)})
    main.capturing = own.capturing = False
    assert call(side) == (side, set()), "the last call was in an earlier capture"


def test_a_synchronous_call_ties_its_tensors_to_no_second_stream(streams, link):
    """torch would not reuse their memory until the GPU had caught up, so a loop would hold that of every call."""
    main, _, own = streams

    def call(asynchronous, after=None):
        """The stream that it ran on, and those that its tensor was recorded on."""
        tensor = mock.Mock(spec=torch.Tensor)
        with link.call(asynchronous, after) as made:
            made.shares(tensor)
            used = torch.cuda.current_stream()
        return used, {each.args[0] for each in tensor.record_stream.call_args_list}

    assert call(False) == (main, {main})
    assert call(True) == call(False, EventHandle()) == (own, {main, own})


def test_a_call_on_the_callers_stream_takes_its_turn_even_if_it_raises(streams, link):
    main, _, own = streams
    with pytest.raises(ww.InvalidArgument), link.call(False):
        main.wait_stream.assert_called_once_with(own)
        own.wait_stream.assert_not_called()
        raise ww.InvalidArgument("after a kernel was queued")
    own.wait_stream.assert_called_once_with(main)
