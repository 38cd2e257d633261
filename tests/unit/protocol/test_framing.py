import contextlib

import msgspec
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nbdist.protocol import events, framing, values
from nbdist.state.output import OutputTail

quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)
plain = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers(), inner),
    max_leaves=10,
)


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@quick
@given(st.lists(st.text()), st.integers(1, 40))
def test_messages_survive_being_cut_anywhere(texts, size):
    sent, unframer = [events.Output(text) for text in texts], framing.Unframer()
    stream = b"".join(map(framing.frame, sent))
    received = [message for piece in pieces(stream, size) for message in unframer.feed(piece)]
    assert [framing.decode(message, events.Event) for message in received] == sent


@quick
@given(st.integers(0, 60), st.binary(min_size=1, max_size=6))
@example(8, b"\x80")  # not UTF-8
def test_a_damaged_message_is_an_event_or_a_decode_error(position, noise):
    data = framing.frame(events.StageEnded("model_load", 1.5, 7, {"dtype": "float32"}))
    damaged = data[:position] + noise + data[position + len(noise) :]
    with contextlib.suppress(msgspec.DecodeError):
        for message in framing.Unframer().feed(damaged):
            assert isinstance(framing.decode(message, events.Event), events.Event)


def test_text_that_is_not_unicode_is_escaped():
    data = framing.encode(events.Notice("caf\udce9"))
    assert framing.decode(data, events.Event).text == "caf\\udce9"


@quick
@given(plain)
def test_values_come_back_equal(value):
    assert values.unpack(msgspec.msgpack.decode(framing.encode(values.pack(value)))) == value


@quick
@given(st.text("ab\r\n", max_size=30), st.integers(1, 5))
def test_output_reads_the_same_however_it_was_cut(text, size):
    whole, cut = OutputTail(), OutputTail()
    whole.write(text)
    for piece in pieces(text, size):
        cut.write(piece)
    assert cut.lines() == whole.lines()
