import bz2
import gzip
import json
import lzma
import subprocess
import sys
import tarfile

import numpy as np
import psutil
import pytest
import zstandard

from monarch_slurm.cli import main
from monarch_slurm.data import prepare, readers
from monarch_slurm.data.prepare import prepare_folder
from monarch_slurm.data.token_files import InputPosition, PreparedManifest
from monarch_slurm.data.tokenizer import find_tokenizer
from monarch_slurm.errors import InputError, NewerFormatError
from tests.data.inputs import (
    json_lines,
    parquet_of,
    samples_of,
    save_tokenizer,
    stored_files,
    stored_tokens,
    texts,
    turns,
    write,
)
from tests.support.runs import wait_until

TEXTS = texts(60)
CLEAN = json_lines(TEXTS)
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
INDENTED = json.dumps(RECORDS, indent=2)
PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


def parquet(values):
    return parquet_of([{"id": number, "text": text} for number, text in enumerate(values)])


def expected_tokens(tokenizer, documents):
    from tokenizers import Tokenizer

    bare = Tokenizer.from_file(f"{tokenizer}/tokenizer.json")
    bare.no_truncation()
    return [[*bare.encode(text).ids, bare.token_to_id("</s>")] for text in documents]


def prepared(tmp_path, name, content, tokenizer, out="out", workers=1, **options):
    path = write(tmp_path / name, content)
    prepare_folder([path], str(tmp_path / out), tokenizer, workers=workers, **options)
    return tmp_path / out


FORMS = {
    "clean.jsonl": lambda: CLEAN,
    "windows.JSONL": lambda: b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n \r\n").rstrip(),
    "wide.jsonl": lambda: CLEAN.decode().encode("utf-16"),
    "joined.ndjson": lambda: CLEAN.replace(b"\n", b"\n\xef\xbb\xbf") + json_lines([""]),
    "packed-in-secret.json": lambda: gzip.compress(CLEAN),
    "table": lambda: parquet(TEXTS),
    "table.jsonl": lambda: parquet(TEXTS),
    "array.json": lambda: json.dumps(RECORDS),
    "windows.json": lambda: ("\r\n" + INDENTED.replace("\n", "\r\n")).encode("utf-16"),
    "array.json.gz": lambda: gzip.compress(INDENTED.encode()),
    "two-arrays.json": lambda: json.dumps(RECORDS[:7]) + "\n[]\n" + json.dumps(RECORDS[7:]),
    "indented.jsonl": lambda: "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "lines.txt": lambda: CLEAN,
    "null-first.txt": lambda: b"null\n" + CLEAN,
    "array.txt": lambda: INDENTED,
    "part-00000.gz": lambda: gzip.compress(CLEAN),
    "unpacked-by-a-browser.jsonl.gz": lambda: CLEAN,
    "lines.parquet": lambda: CLEAN,
    **{
        f"two-streams.jsonl.{suffix}": lambda pack=pack: pack(CLEAN[:999]) + pack(CLEAN[999:])
        for suffix, pack in PACKERS.items()
    },
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_the_records_gives_the_tokenizers_own_tokens(tmp_path, tokenizer, name):
    out = prepared(tmp_path, name, FORMS[name](), tokenizer)
    documents = expected_tokens(tokenizer, TEXTS)
    assert stored_tokens(out) == [token for document in documents for token in document]
    starts = np.cumsum([0, *map(len, documents)])[:-1]
    assert np.fromfile(out / "documents.u64", "<u8").tolist() == starts.tolist()
    assert len(list(out.glob("tokens-*"))) > 1


@pytest.mark.parametrize("spaces_first", [False, True])
@pytest.mark.parametrize("text", [" ".join(TEXTS), "日本,42\n" * 500], ids=["words", "lines"])
def test_cutting_a_long_text_changes_no_token(tmp_path, text, spaces_first):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", spaces_first=spaces_first)
    out = prepared(tmp_path, "a.txt", "\ufeff" + text.replace("\n", "\r\n"), tokenizer)
    assert [stored_tokens(out)] == expected_tokens(tokenizer, [text])


def test_a_record_with_long_stretches_between_words_keeps_its_tokens(tmp_path, tokenizer):
    text = " ".join(["日本" * 400, "king", "queen", "naïve" * 300])
    out = prepared(tmp_path, "a.jsonl", json_lines([text]), tokenizer)
    assert [stored_tokens(out)] == expected_tokens(tokenizer, [text])


@pytest.mark.parametrize("length", [999, 1000, 1001, 2000, 2001])
def test_a_text_with_nowhere_to_cut_loses_nothing(tmp_path, tokenizer, length):
    out = prepared(tmp_path, "a.txt", "日" * length, tokenizer)
    assert find_tokenizer("", tokenizer).decode(stored_tokens(out)) == f"<s>{'日' * length}</s>"


def test_bytes_are_kept_as_they_are(tmp_path):
    content = b"\xef\xbb\xbf" + bytes(range(256)) * 9 + b"\r\n"
    assert bytes(stored_tokens(prepared(tmp_path, "a", gzip.compress(content), "bytes"))) == content
    records = prepared(tmp_path, "a.jsonl", json_lines(["é", "b"], "x"), "bytes", "b", field="x")
    assert bytes(stored_tokens(records)) == "é\nb\n".encode()


def test_text_for_bytes_is_at_the_position_that_earlier_releases_stored(tmp_path):
    path = write(tmp_path / "a.txt", b"the na\xc3\xafve king \xff\r\n" * 200)
    blank = PreparedManifest(kind="text", tokenizer="bytes", dtype="u1", shard_tokens=700)
    _, second, *_ = prepare.read_chunks([path], readers.ChunkReader("text", None, True), blank)
    assert second.position == InputPosition(files=0, chunks=2, crc=3696773303)


BAD = {
    "not JSON": ("a.jsonl", lambda: CLEAN + b'\n{"text": "x\n', "a.jsonl, line 62: it is not JSON"),
    "strings": ("a.txt", lambda: b'["x", "y"]', "record 1: it is not a JSON object"),
    "repr": ("a.txt", lambda: b"{'text': 'x'}", "line 1: it is not JSON"),
    "cut array": ("a.json", lambda: INDENTED[:-2], "a.json, line 241: it is not JSON"),
    "no comma": ("a.json", lambda: '[{"text": "x"}\n{"text": "y"}]', "line 2: it is not JSON"),
    "long element": ("a.json", lambda: '[\n{"text": "' + "x" * 9000, "line 2: it is not JSON"),
    "element": ("a.json", lambda: json.dumps([*RECORDS, {"text": 1}]), "record 61: `text` is of"),
    "column": ("a.parquet", lambda: parquet_of([{"body": "x"}]), "has no `text`, but has body"),
    "only nulls": ("a.parquet", lambda: parquet([None] * 2), "no text, only 2 empty records"),
    "field": (
        "a.jsonl",
        lambda: CLEAN + b'{"body": ""}',
        "line 61: it has no `text`, but has body",
    ),
    "latin": ("a.jsonl", lambda: CLEAN + b'{"text": "\xe9"}', "line 61: it is not valid UTF-8"),
    "surrogate": ("a.jsonl", lambda: b'{"text": "\\ud800"}', "line 1: it is not valid UTF-8"),
    "long": ("a.jsonl", lambda: CLEAN + json_lines(["x" * 5000]), "line 61: the record is longer"),
    "latin text": ("a.txt", lambda: b"some text\n" * 500 + b"\xe9", "a.txt, line 501: byte 0xe9"),
    "16-bit tokens": ("a.dat", lambda: b"a\0b\0" * 9, "a.dat, line 1: byte 0x00 is not UTF-8"),
    "row": ("a.parquet", lambda: parquet([7]), "a.parquet, row 1: `text` is of type int"),
    "cut table": ("a.parquet", lambda: parquet(TEXTS)[:-9], "a.parquet is damaged or truncated"),
    "zip": ("a.zip", lambda: b"PK\x03\x04", "zip format"),
    "blank": ("a.jsonl", lambda: b"\n\n", "holds no text"),
    "empty": ("a.txt", lambda: b"", "a.txt is empty"),
    **{
        f"cut {suffix}": ("a.txt", lambda pack=pack: pack(CLEAN)[:-9], "is damaged or truncated")
        for suffix, pack in PACKERS.items()
    },
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_refused_with_its_place(tmp_path, tokenizer, capsys, monkeypatch, case):
    monkeypatch.setitem(readers.LONGEST_RECORD, "text", 4000)
    name, content, message = BAD[case]
    options = ["--out", str(tmp_path / "out"), "--tokenizer", tokenizer, "--workers", "1"]
    assert main(["data", "prepare", write(tmp_path / name, content()), *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
def test_empty_and_null_records_are_skipped_and_counted(tmp_path, capsys, name):
    records = [{"text": text} for text in ("one", "", None, "two")]
    content = {
        "a.jsonl": lambda: "\n\n".join(map(json.dumps, [*records, None, {"text": float("nan")}])),
        "a.json": lambda: json.dumps([*records, None, {}]),
        "a.parquet": lambda: parquet_of([*records, {}, {}]),
    }
    path = write(tmp_path / name, content[name]())
    assert main(["data", "prepare", path, f"--out={tmp_path}/out", "--tokenizer=bytes"]) == 0
    assert bytes(stored_tokens(tmp_path / "out")) == b"one\ntwo\n"
    assert "Skipped 4 empty records." in capsys.readouterr().out
    tokens = samples_of(tmp_path, path, seq_len=7, validation_fraction=0).training([0]).tokens
    assert sorted(tokens[0]) == sorted(b"one\ntwo\n")
    assert "skipped 4 empty records" in capsys.readouterr().err


def test_skip_bad_goes_on_from_a_refusal_and_counts_what_it_skips(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(readers.LONGEST_RECORD, "text", 4000)
    monkeypatch.setattr(prepare, "COMMIT_SECONDS", 0)
    bad = [b'{"text": "x', b"7", b'{"body": "x"}', b'{"text": "\xe9"}', json_lines(["x" * 9000])]
    path = write(tmp_path / "a.jsonl", CLEAN + b"\n".join(bad) + json_lines(["", "end"]) + b"?")
    command = ["data", "prepare", path, f"--out={tmp_path}/out", "--tokenizer=bytes", "--workers=1"]
    assert main(command) == 2
    assert "--skip-bad" in capsys.readouterr().err
    assert main([*command, "--skip-bad"]) == 0
    assert bytes(stored_tokens(tmp_path / "out")).decode() == "\n".join([*TEXTS, "end", ""])
    shown = capsys.readouterr()
    assert "Skipped 1 empty record and 6 malformed records." in shown.out
    assert all(f"a.jsonl, line {n}: " in shown.err for n in (61, 62, 63, 64, 65, 68))


def test_skip_bad_skips_a_first_line_that_opens_like_an_array(tmp_path):
    out = prepared(tmp_path, "a.jsonl", b"[INFO] dumping\n" + CLEAN, "bytes", skip_bad=True)
    assert bytes(stored_tokens(out)).decode() == "\n".join([*TEXTS, ""])


def test_conversations_give_the_same_tokens_in_every_container(tmp_path, tokenizer):
    import pyarrow

    records = [{"messages": turns("speak", text)} for text in TEXTS[:30]]
    as_text = [{"messages": [*map(json.dumps, record["messages"])]} for record in records]
    forms = {
        "a.jsonl": "\n".join(map(json.dumps, [*records, {"messages": None}])),
        "a.json": json.dumps([None, *records], indent=1),
        "a.parquet": parquet_of([*records, {}]),
        "json-type.parquet": parquet_of(
            [*as_text, {}], pyarrow.schema({"messages": pyarrow.list_(pyarrow.json_())})
        ),
    }
    outs = [
        prepared(tmp_path, *form, tokenizer, f"{form[0]}.out", kind="chat")
        for form in forms.items()
    ]
    assert all(stored_tokens(out) == stored_tokens(outs[0]) for out in outs)
    assert {(m.documents, m.empty_records) for m in map(PreparedManifest.read, outs)} == {(30, 1)}


@pytest.fixture
def stopped(tmp_path, tokenizer, monkeypatch):
    """Stopped by a bad record at the end of the second file."""
    monkeypatch.setattr(prepare, "COMMIT_SECONDS", 0)
    first = CLEAN + json_lines(["end"])
    paths = [write(tmp_path / "a.jsonl", first), write(tmp_path / "b.jsonl", CLEAN + b"?")]
    with pytest.raises(InputError, match="line 61"):
        prepare_folder(paths, str(tmp_path / "out"), tokenizer, workers=1)
    write(tmp_path / "b.jsonl", CLEAN)
    return paths


def test_a_corrected_record_costs_no_new_start(tmp_path, tokenizer, stopped, capsys):
    with pytest.raises(InputError, match="is unfinished"):
        samples_of(tmp_path, tmp_path / "out")
    capsys.readouterr()
    prepare_folder(stopped, str(tmp_path / "out"), tokenizer, workers=1)
    assert capsys.readouterr().err.startswith("100% of the input read")
    prepare_folder(stopped, str(tmp_path / "fresh"), tokenizer, workers=2)
    assert stored_files(tmp_path / "out") == stored_files(tmp_path / "fresh")


def test_a_resume_refuses_whatever_would_change_the_written_tokens(tmp_path, tokenizer, stopped):
    changed = write(tmp_path / "c.jsonl", CLEAN.replace(b"king", b"kong", 1))
    other = save_tokenizer(tmp_path / "other", size=280)
    out, before = str(tmp_path / "out"), stored_files(tmp_path / "out")
    for paths, name, options, message in [
        ([changed, stopped[1]], tokenizer, {}, "other input files"),
        ([stopped[0], changed], tokenizer, {}, "other input files"),
        (stopped[:1], tokenizer, {}, "other input files"),
        (stopped, tokenizer, {"field": "body"}, "another --field"),
        (stopped, tokenizer, {"kind": "chat"}, "begun with --format text"),
        (stopped, other, {}, "another tokenizer"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare_folder(paths, out, name, workers=1, **options)
    assert stored_files(tmp_path / "out") == before


def test_a_finished_or_foreign_folder_is_left_alone(tmp_path, tokenizer):
    out = prepared(tmp_path, "a.jsonl", CLEAN, tokenizer)
    before = stored_files(out)
    prepared(tmp_path, "a.jsonl", CLEAN, tokenizer)
    write(tmp_path / "b.jsonl", CLEAN)
    with pytest.raises(InputError, match="is finished, from fewer files"):
        prepare_folder([f"{tmp_path}/*.jsonl"], str(out), tokenizer)
    assert stored_files(out) == before
    with pytest.raises(InputError, match="holds other files"):
        prepared(tmp_path, "a.jsonl", CLEAN, tokenizer, out="out/tokenizer")


def test_a_newer_format_is_refused(tmp_path):
    out = prepared(tmp_path, "a.jsonl", CLEAN, "bytes")
    write(out / "prepared.json", '{"format": 99}')
    with pytest.raises(NewerFormatError):
        samples_of(tmp_path, out)
    with pytest.raises(NewerFormatError):
        prepared(tmp_path, "a.jsonl", CLEAN, "bytes")


HALTING = """
import signal, sys
from monarch_slurm.data import prepare, readers
readers.CHUNK_CHARACTERS, prepare.SHARD_TOKENS, prepare.COMMIT_SECONDS = 1000, 700, 0
commit = prepare.ShardWriter.commit
def halting(writer):
    if writer.manifest.tokens > 2100:  # with tokens on disk that the manifest does not cover
        print("halted", flush=True)
        signal.pause()
    commit(writer)
prepare.ShardWriter.commit = halting
prepare.prepare_folder(sys.argv[1:2], *sys.argv[2:], workers=3)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.txt.gz"])
def test_after_kill_9_the_same_command_gives_the_same_bytes(tmp_path, tokenizer, name):
    content, out = gzip.compress(CLEAN * 2), tmp_path / "out"
    command = [sys.executable, "-c", HALTING, write(tmp_path / name, content), str(out), tokenizer]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"halted\n"
            workers = psutil.Process(process.pid).children()
            with pytest.raises(InputError, match="Another `data prepare` is writing"):
                prepared(tmp_path, name, content, tokenizer)
        finally:
            process.kill()
    assert len(workers) == 3
    wait_until(lambda: not any(map(is_alive, workers)), timeout=20)
    assert 0 < json.loads((out / "prepared.json").read_text())["tokens"] < len(stored_tokens(out))
    prepared(tmp_path, name, content, tokenizer, workers=2)
    assert stored_files(out) == stored_files(prepared(tmp_path, name, content, tokenizer, "whole"))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_named_field_means_records_and_an_archive_is_no_text(tmp_path, capsys):
    part = write(tmp_path / "part-00000", json_lines(["one", "two"]))
    assert (
        main(["data", "prepare", part, f"--out={tmp_path}/a", "--tokenizer=bytes", "--field=text"])
        == 0
    )
    assert bytes(list(stored_tokens(tmp_path / "a"))) == b"one\ntwo\n"
    with tarfile.open(tmp_path / "c.tar.gz", "w:gz") as archive:
        archive.add(part)
    assert main(["data", "prepare", archive.name, f"--out={tmp_path}/b", "--tokenizer=bytes"]) == 2
    assert "is a tar archive" in capsys.readouterr().err


def test_files_that_are_all_empty_are_refused(tmp_path, capsys):
    for name in "ab":
        (tmp_path / f"{name}.txt").touch()
    files = [str(path) for path in tmp_path.iterdir()]
    assert main(["data", "prepare", *files, f"--out={tmp_path}/out", "--tokenizer=bytes"]) == 2
    assert "no text" in capsys.readouterr().err
