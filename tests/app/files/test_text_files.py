import gzip

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from app.files.text import TextError, decode, read_text


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
@example("hi!\n", "utf-8")
@example("What ±# is", "utf-8")
@example("+/v8-", "utf-8")
@example("# coding: cp1252\n£ the {x}#", "utf-8")
@example("a" * 9000 + "é", "utf-8")
def test_unicode_is_never_taken_for_another_encoding(text, encoding):
    assert decode(text.encode(encoding), "it") == text


@pytest.mark.parametrize("text", ["é", "£5?", "½ cup ± 5°", "It’s “fine” – 5 €\r\n", "a" * 9000 + "ñ"])
def test_windows_1252_is_read_and_the_user_is_told(text, caplog):
    assert decode(text.encode("cp1252"), "it") == text
    assert "it is not UTF-8, and is read as Windows-1252" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["", "é", "привет\r\n"])
def test_a_byte_order_mark_decides_and_is_dropped(text, encoding, caplog):
    assert decode(f"\ufeff{text}".encode(encoding), "it") == text
    assert not caplog.text


@pytest.mark.parametrize(
    "raw",
    [
        "привет".encode("utf-16")[:-1],
        "café".encode("utf-8-sig") + b"\xe9",
        "こんにちは、世界。".encode("shift_jis"),
        "It’s “fine”".encode() + b"\x81",
        "hello".encode("utf-16-le"),
    ],
    ids=["cut UTF-16", "against its mark", "Shift JIS", "damaged UTF-8", "UTF-16 with no mark"],
)
def test_bytes_that_fit_no_promised_encoding_are_refused_and_never_guessed_at(raw, caplog):
    with pytest.raises(TextError, match="it is not text"):
        decode(raw, "it")
    assert not caplog.text


def test_what_is_not_a_text_file_is_refused_by_name(tmp_path):
    (tmp_path / "packed").write_bytes(gzip.compress(b"text", mtime=0))
    for name, cause in [("packed", "is not text"), ("absent", "No such file"), ("", "Is a directory")]:
        with pytest.raises(TextError, match=f"{tmp_path / name}.*{cause}"):
            read_text(tmp_path / name)
