"""Spans that share memory over time."""

from pulse_swarm.sync.spans import SPAN_ELEMENTS, empty_span


def test_a_span_gets_anothers_memory_only_when_every_view_of_that_is_gone():
    first = empty_span(SPAN_ELEMENTS).fill_(1)
    address, view = first.data_ptr(), first[5:].numpy()
    del first
    others = [empty_span(SPAN_ELEMENTS - 1).fill_(2) for _ in range(3)]
    assert (view == 1).all()
    assert len({address, *(other.data_ptr() for other in others)}) == 4
    del view
    assert empty_span(SPAN_ELEMENTS).data_ptr() == address
