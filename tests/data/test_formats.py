"""What is not prose is never tokenized as prose."""

import gzip
import json

import pytest

from monarch_slurm.data.corpus_builder import build_corpus
from monarch_slurm.data.formats import Container, format_of
from monarch_slurm.data.prepare import prepare_folder
from monarch_slurm.errors import InputError
from tests.data.inputs import json_lines, parquet_of, recipe_of, stored_tokens, texts, write

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
PAGE = "<!DOCTYPE html>\n<html><body>403 Forbidden</body></html>\n"
PROSE = "The tide comes in, and then it goes out.\n" * 9
TABLE = 'id,text\n1,"High tide,\nat noon"\n2,Low tide\n'

REFUSED = {
    "train.parquet": (POINTER, "Git LFS pointer"),
    "train.txt": (POINTER, "Git LFS pointer"),
    "books.txt.gz": (PAGE, "web page"),
    "books.txt": (PAGE, "web page"),
    "bucket.jsonl": ('<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code>', "web page"),
    "prose.PARQUET": (PROSE, "named as a .PARQUET file"),
    "prose.txt.zst": (PROSE, "named as a .zst file"),
    "empty.parquet": ("", "is empty"),
    "one-column.CSV": ("text\nHigh tide\n", "is a table"),
    "commas.txt": (TABLE, "is a table"),
    "excel.txt": ("\ufeffTides\r\n\r\n" + TABLE.replace(",", ";"), "is a table"),
    "wide.txt": (TABLE.replace(",", "\t").encode("utf-16"), "is a table"),
    "unfamiliar": ("port|Tide height\n" + "Brest|7.5\n" * 9000, "is a table"),
    "long-cell": ("id,text\n1," + "tide " * 20000, "is a table"),
    "spaces.txt": ('id, text\n1, "High tide, at noon"\n \n2, Low tide\n', "is a table"),
    "trailing.txt": ("id,text,\n1,High tide,\n2,Low tide,\n", "is a table"),
    "ragged.txt": ("id,text\n" + "1,High tide\n" * 9 + "2,Low, at noon\n", "is a table"),
    "gone.txt": ("404: Not Found", "server's answer"),
    "allocated.txt": (bytes(999), "zero bytes"),
    "cover.txt": (b"\x89PNG\r\n\x1a\n" + PROSE.encode(), "PNG format"),
    "paper.txt": (b"%PDF-1.7\n" + PROSE.encode(), "PDF format"),
    "tokens": (b"\x93NUMPY\x01\x00" + bytes(200), "NumPy format"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_text_is_refused_before_anything_is_written(tmp_path, name):
    content, message = REFUSED[name]
    paths = [write(tmp_path / "good.txt", PROSE), write(tmp_path / name, content)]
    with pytest.raises(InputError, match=f"{name} .*{message}"):
        prepare_folder(paths, str(tmp_path / "out"), "bytes")
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match=f"{name} .*{message}"):
        build_corpus(recipe_of(*paths), tmp_path, "bytes")


@pytest.mark.parametrize(
    ("content", "message"),
    [(gzip.compress(PROSE.encode()), "gzip file inside a gzip"), (TABLE.encode(), "is a table")],
    ids=["gzip", "table"],  # gzip stores the time, and all pytest workers must make the same ids
)
def test_compression_hides_nothing(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        format_of(write(tmp_path / "a.gz", gzip.compress(content)))


@pytest.mark.parametrize(
    "text",
    [
        PROSE,
        "Hello, world\nGoodbye, moon\nWell, then\nSo, long\n",
        "Text, and how to read it\n" + PROSE.replace(",", ""),
        '# Usage\n\nSend this:\n[{"text": "tide"}]\n' + PROSE,
        "la,la\n" * 9,
        "[1] A footnote.\n[2] Another.\n",
        "[Enter the king]\n" + PROSE,
        "{{Infobox tide}}\n" + PROSE,
        'Send this:\n{"text": "tide"}\n' + PROSE,
        "def tide():\n" + "\treturn 1\n" * 9,
        "| port | text |\n|---|---|\n| Brest | high |\n",
        "<doc id=1>\n" + PROSE,
    ],
)
def test_prose_that_resembles_records_stays_prose(tmp_path, text):
    assert format_of(write(tmp_path / "a.txt", text)) is Container.TEXT


def test_an_array_behind_a_comment_is_no_prose(tmp_path):
    path = write(tmp_path / "a.txt", "// exported\n" + json.dumps([{"text": "tide"}], indent=1))
    with pytest.raises(InputError, match="line 1: it is not JSON"):
        build_corpus(recipe_of(path), tmp_path, "bytes")


def test_markup_under_its_own_name_is_text(tmp_path):
    assert format_of(write(tmp_path / "a.html", PAGE)) is Container.TEXT


def test_a_launch_reads_records_as_records_under_any_name(tmp_path):
    records = [{"text": text} for text in texts(9)]
    forms = [json_lines(texts(9)), json.dumps(records, indent=1), parquet_of(records)]
    for content in forms:
        (part,) = build_corpus(recipe_of(write(tmp_path / "a.txt", content)), tmp_path, None).parts
        stored = bytes(stored_tokens(tmp_path / part.path))
        assert stored.decode() == "".join(f"{text}\n" for text in texts(9))
