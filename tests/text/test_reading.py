import codecs

import pytest

from hf_tinygpt import InputError
from hf_tinygpt.text import reading
from hf_tinygpt.text.demo import demo_text
from hf_tinygpt.text.reading import find_files, read_documents

TEXT = "Игрок\n\n  床前明月光 🙂\tend\n"


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    ],
    ids=["clean", "BOM", "BOM and CRLF", "CR", "UTF-16 and CRLF", "UTF-16 big-endian"],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, tmp_path):
    (file := tmp_path / "A [draft].TXT").write_bytes(saved)
    assert read_documents(find_files(file)) == [TEXT]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("one\nИгрок".encode("cp1251"), r"book.txt is not UTF-8 text: line 2 has the byte 0xc8"),
        ("abc".encode("utf-16-le"), r"book.txt is not plain text: line 1 has a NUL byte"),
        (b"\x89PNG\r\n", r"book.txt is not UTF-8 text"),
        (b"", r"no text in .*book.txt"),
        (codecs.BOM_UTF8 + b" \r\n", r"no text in .*book.txt"),
    ],
)
def test_a_file_that_is_not_text_is_named(saved, message, tmp_path):
    (file := tmp_path / "book.txt").write_bytes(saved)
    with pytest.raises(InputError, match=message):
        read_documents([file])


def test_patterns_expand_in_sorted_order_and_paths_keep_theirs(tmp_path):
    for name in ("b.txt", "a.txt", "c.md"):
        (tmp_path / name).write_text(name)
    assert read_documents(find_files([tmp_path / "c.md", str(tmp_path / "*.txt")])) == ["c.md", "a.txt", "b.txt"]


def test_bad_sources_say_what_to_do(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        find_files(tmp_path)
    with pytest.raises(InputError, match=r"no file named.*texts="):
        find_files("Once upon a time " * 100)
    with pytest.raises(InputError, match=r"texts=\[text\]"):
        read_documents([], "one string")
    with pytest.raises(InputError, match=r"texts\[1\] is a NoneType"):
        read_documents([], ["fine", None])
    with pytest.raises(InputError, match=r"texts\[0\] is not valid Unicode"):
        read_documents([], ["half a pair \ud83d"])
    with pytest.raises(InputError, match="one way"):
        read_documents([], None)


def test_the_size_limit_is_stated(book, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match=r"60.0 kB; the limit is 1.0 kB"):
        read_documents([book])


def test_the_demo_text_is_long_and_repeats_no_paragraph():
    paragraphs = demo_text().split("\n\n")
    assert len(demo_text()) > 200_000
    assert len(set(paragraphs)) == len(paragraphs)
