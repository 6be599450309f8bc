import csv
import gzip
import hashlib
import json
import logging
import os
import random
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest

import pocketlm
from helpers import (
    CHINESE_TEXT,
    QUICK_FLAGS,
    ROOT,
    assert_same_tensors,
    make_text,
    write_records,
)
from pocketlm.data import corpus, files, readers
from pocketlm.data.batch import get_step_indices
from pocketlm.data.columns import ColumnMapping
from pocketlm.data.corpus import Corpus
from pocketlm.data.pretraining import PretrainingData, get_training_starts, get_validation_windows
from pocketlm.errors import UserError
from pocketlm.tokenization.bpe import END_OF_TEXT, train_bpe
from pocketlm.tokenization.tokenizer import create_tokenizer
from pocketlm.training.config import TrainSettings
from train import get_batch

CASES = Path(__file__).parent / "cases"
DOCUMENTS = ["First line\nsecond line", "春风吹过小桥", 'a "quote", a comma']
RECORDS = [{"id": number, "text": text} for number, text in enumerate(DOCUMENTS)]
PLAIN_TEXT = END_OF_TEXT.join(DOCUMENTS)
JSONL_TEXT = "\n\n".join(map(json.dumps, RECORDS))


def read_documents(*names, encoding="utf-8", clean=False, columns=()):
    columns = ColumnMapping(columns)
    paths = files.find_text_files([*map(str, names)], encoding, columns)
    return "".join(Corpus(paths, encoding, clean, columns).read_segments()).split(END_OF_TEXT)[1:]


def open_corpus(*names, **settings):
    return PretrainingData(TrainSettings(data=[*map(str, names)], **settings))


def prepare_corpus(*names, tokenizer=None, **settings):
    """Return the training text, the validation text, the tokenizer and the token files."""
    data = open_corpus(*names, **settings)
    tokenizer = tokenizer or data.train_tokenizer(TrainSettings())
    token_files = data.tokenize(tokenizer)
    texts = [tokenizer.decode(file.tolist()) for file in token_files]
    return *texts, tokenizer, token_files


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.txt", PLAIN_TEXT.encode(), "utf-8"),
        ("a.md", PLAIN_TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "utf-8"),
        ("a.txt", PLAIN_TEXT.encode("gbk"), "gbk"),
        ("a.txt", PLAIN_TEXT.encode("utf-16"), "utf-16"),
        ("a.txt.gz", gzip.compress(PLAIN_TEXT.encode(), mtime=0), "utf-8"),
        ("a.jsonl", JSONL_TEXT.encode("utf-8-sig"), "utf-8"),
        (
            "a.JSONL.gz",
            gzip.compress(JSONL_TEXT.replace("text", "Text").encode(), mtime=0),
            "utf-8",
        ),
        ("a.json", json.dumps(RECORDS, indent=2).encode(), "utf-8"),
        ("a.json", JSONL_TEXT.encode(), "utf-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_format_and_encoding_yields_the_same_documents(name, content, encoding):
    Path(name).write_bytes(content)
    assert (
        read_documents(name, encoding=encoding)
        == read_documents(".", encoding=encoding)
        == DOCUMENTS
    )


def test_parquet_rows_are_documents():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(RECORDS), "a.parquet")
    assert read_documents("a.parquet") == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", CHINESE_TEXT.encode("gbk"), "--encoding"),
        ("a.txt", "text".encode("utf-16"), "--encoding"),
        ("a.txt", "text".encode("utf-16-le"), "--encoding"),
        ("a.txt", b"", "empty"),
        ("a.txt", b" \n\n", "too little text"),
        ("a.txt.gz", gzip.compress(make_text().encode(), mtime=0)[:100], "gzip"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": oops}\n', "line 3"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b', "line 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_file_is_reported_with_its_name_and_cause(
    run_expecting_error, name, content, expected
):
    Path(name).write_bytes(content)
    message = run_expecting_error("train", *QUICK_FLAGS, "--data", name)
    assert name in message and expected in message
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "delimiter", "is_read_differently"),
    [
        ("table_inside_a_cell.csv", ",", True),
        ("keys_inside_a_cell.csv", ",", True),
        ("one_column.tsv", "\t", False),
    ],
)
def test_a_cell_is_never_taken_for_the_header(name, delimiter, is_read_differently):
    path, columns = CASES / name, ColumnMapping()
    if name.endswith(".tsv"):  # its second row is not valid CSV, as text follows a closing quote
        expected = ["Hello, world", '"Stop," she said.']
    else:
        with open(path, newline="") as file:
            expected = [row["text"] for row in csv.DictReader(file, delimiter=delimiter)]
    assert read_documents(path) == expected
    readers.read_first_record(path, "utf-8", columns)
    assert columns.is_read_differently == is_read_differently


@pytest.mark.parametrize("title", ["", "Export, March\n\n", "Prompt\n", "sep=,\n"])
def test_an_ordinary_table_is_read_as_before(title):
    Path("a.csv").write_text(f"{title}prompt,output\ninput,text\n")
    columns = ColumnMapping()
    record = readers.read_first_record(Path("a.csv"), "utf-8", columns)
    assert record == {"prompt": "input", "output": "text"} and not columns.is_read_differently


@pytest.mark.parametrize("seed", range(3))
def test_any_table_that_the_csv_module_writes_is_read_back(seed):
    generator = random.Random(seed)
    parts = [*',;|\t"\n ', "text", "input", "output", "answer", "question", "sep=", "A", "春"]
    for _ in range(200):
        header = generator.sample(["id", "output", "note", "input"], generator.randint(0, 4))
        header.insert(generator.randint(0, len(header)), "text")
        rows = [
            ["".join(generator.choices(parts, k=generator.randint(0, 6))) for _ in header]
            for _ in range(generator.randint(1, 8))
        ]
        rows = [row for row in rows if "".join(row).strip() and row != header]
        delimiter = generator.choice(",;|\t" if len(header) > 1 else ",\t")
        path = Path("a.tsv" if delimiter == "\t" else "a.csv")
        quoting = generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        with open(path, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
        records = readers.read_records(path, "utf-8", ColumnMapping(), lambda record, _: record)
        assert list(records) == [dict(zip(header, row, strict=True)) for row in rows]


def test_records_longer_than_a_block_are_read_up_to_max_record_length(monkeypatch):
    write_records("a.jsonl", [{"text": "word " * 500_000}, {"text": "last"}])
    assert read_documents("a.jsonl") == ["word " * 500_000, "last"]
    monkeypatch.setattr(readers, "MAX_RECORD_LENGTH", 2_000_000)
    with pytest.raises(UserError, match="line 1.*2,000,000 characters"):
        read_documents("a.jsonl")


def test_separators_and_words_are_preserved_across_block_boundaries(monkeypatch):
    monkeypatch.setattr(corpus, "BLOCK_SIZE", 64)
    stories = [make_text(number % 4 + 1, number) for number in range(60)]
    Path("a.txt").write_text(END_OF_TEXT.join(stories))
    assert read_documents("a.txt") == stories


def test_non_text_files_in_a_directory_are_skipped_and_logged(caplog):
    caplog.set_level(logging.INFO)
    contents = {"a.md": "A", "src/b.py": "B", ".env": "no", ".git/c": "no", "d.png": "\0\1"}
    for name, text in (contents | {"package.json": '{"name": "no"}'}).items():
        Path("notes", name).parent.mkdir(parents=True, exist_ok=True)
        Path("notes", name).write_text(text)
    assert read_documents("notes", "notes/a.md") == ["A", "B"]
    assert "Skipped 4" in caplog.text and "package.json" in caplog.text


def test_clean_strips_html_and_whitespace():
    Path("a.html").write_text(
        "<style>p{}</style><p>1 &lt; 2,   <b>yes</b> </p>\n\n\n\n<!-- x -->3 < 4"
    )
    assert read_documents("a.html", clean=True) == ["1 < 2, yes\n\n3 < 4"]


def test_the_last_tenth_is_held_out_from_model_and_tokenizer():
    head = make_text()[:9000]
    Path("a.txt").write_text(head + " zq!?" * 200)
    training, validation, tokenizer, _ = prepare_corpus("a.txt")
    assert (training, validation) == (END_OF_TEXT + head, END_OF_TEXT + " zq!?" * 200)
    assert len(tokenizer.encode("zq")) == 2


def test_a_sorted_file_is_split_across_its_topics_with_duplicates_in_one_split():
    texts = [f"topic{n // 100} record {n}." for n in range(500)]
    write_records("a.jsonl", [{"text": text} for text in texts + texts[1:]])
    training, validation, *_ = prepare_corpus("a.jsonl")
    assert all(f"topic{n}" in training and f"topic{n}" in validation for n in range(5))
    assert all((text in training) != (text in validation) for text in texts[1:])


def test_val_data_inside_the_training_directory_is_not_trained_on():
    Path("a.txt").write_text("train on this")
    Path("b.txt").write_text("hold this out")
    texts = prepare_corpus(".", val_data=["b.txt"])[:2]
    assert texts == (END_OF_TEXT + "train on this", END_OF_TEXT + "hold this out")


def test_the_cache_is_keyed_on_content_and_tokenizer(monkeypatch):
    Path("a.txt").write_text("one text, " * 20)
    first = prepare_corpus("a.txt")
    assert (
        prepare_corpus("a.txt", tokenizer=create_tokenizer(train_bpe("other", 0)))[:2] == first[:2]
    )
    Path("a.txt").write_text("two text, " * 20)
    assert "two" in prepare_corpus("a.txt")[0]
    monkeypatch.setattr(Corpus, "read_segments", None)  # so reading anything would fail
    Path("moved.txt").write_text("one text, " * 20)
    assert prepare_corpus("moved.txt")[:2] == first[:2]


def test_a_renamed_file_is_parsed_by_its_new_extension():
    Path("a.txt").write_text('{"text": "one text, and then some more of it"}')
    assert "{" in prepare_corpus("a.txt")[0]
    assert "{" not in prepare_corpus(str(Path("a.txt").rename("a.jsonl")))[0]


def test_token_ids_above_65535_are_stored_intact():
    text = "".join(map(chr, range(0x20000, 0x20000 + 66000)))
    Path("a.txt").write_text(text[-200:], encoding="utf-8")
    training, _, tokenizer, _ = prepare_corpus(
        "a.txt", tokenizer=create_tokenizer(train_bpe(text, 0))
    )
    assert tokenizer.encode(text[-200])[0] > 65536
    assert training == END_OF_TEXT + text[-200:-20]


def test_the_tokenizer_sample_is_bounded_and_spans_the_corpus(monkeypatch):
    monkeypatch.setattr(corpus, "SAMPLE_SIZE", 20_000)
    Path("a.txt").write_text("".join(letter * 100_000 for letter in "abcdefgh"))
    sample = open_corpus("a.txt", val_share=0).read_sample().strip()
    assert len(sample) <= 40_000 and set(sample) == set("abcdefgh")


def test_an_epoch_visits_each_item_once_in_a_new_order():
    items = [item for step in range(10) for _, item in get_step_indices(step, 50, 10, seed=0)]
    assert sorted(items[:50]) == sorted(items[50:]) == list(range(50))
    assert items[:50] != items[50:] and items[:50] != sorted(items[:50])


def test_targets_are_the_next_tokens_and_validation_is_complete_or_bounded(text_file):
    *_, tokenizer, (training, validation) = prepare_corpus(text_file)
    settings = TrainSettings(context=16, batch_size=4, eval_tokens=9999)
    batch = get_batch(training, *get_training_starts(3, len(training), settings, False))
    assert batch.tokens.shape == (4, 16) and (batch.tokens[:, 1:] == batch.targets[:, :-1]).all()
    batches = [get_batch(validation, *w) for w in get_validation_windows(len(validation), settings)]
    assert [id for b in batches for id in b.targets.flatten()] == validation[1:].tolist()
    windows = get_validation_windows(len(validation), replace(settings, eval_tokens=64))
    assert sum(len(starts) * length for starts, length in windows) == 64


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Serve `files` on loopback, with the headers that huggingface_hub needs."""
    state = SimpleNamespace(files={}, headers={})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = state.files.get(unquote(self.path).partition("?")[0])
            self.send_response(404 if content is None else 200)
            content = content or b""
            headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": "a" * 40}
            headers |= {} if content else {"X-Error-Code": "EntryNotFound"}
            for key, value in (headers | {"Content-Length": len(content)} | state.headers).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("POCKETLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{http_server.server_port}"
        yield state
        http_server.shutdown()


@pytest.mark.parametrize("name", ["宋词/a b.jsonl.gz", "%E5%AE%8B%E8%AF%8D/a%20b.jsonl.gz?raw=1"])
def test_a_url_is_downloaded_once_and_read_by_its_suffix(server, name):
    server.files["/宋词/a b.jsonl.gz"] = gzip.compress(JSONL_TEXT.encode())
    assert read_documents(f"{server.url}/{name}") == DOCUMENTS
    server.files.clear()
    assert [text for _, text in pocketlm.read_documents(f"{server.url}/{name}")] == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "headers", "expected"),
    [
        ("b.txt", {}, "404"),
        ("a.txt", {"Content-Length": 9}, "4 bytes are missing"),
        ("a.txt", {"Content-Type": "text/html; charset=utf-8"}, "web page"),
        ("a.txt#sha256=00", {}, "hash differs"),
    ],
)
def test_a_failed_download_is_one_line_and_leaves_no_file(
    server, run_expecting_error, name, headers, expected
):
    server.files["/a.txt"], server.headers = b"To be", headers
    message = run_expecting_error("train", "--data", f"{server.url}/{name}")
    assert f"cannot download {server.url}/{name}" in message and expected in message
    assert not any(path.is_file() for path in Path("cache").rglob("*"))


def test_shakespeare_is_a_url_with_a_hash(server, monkeypatch):
    server.files["/input.txt"] = b"To be"
    url = f"{server.url}/input.txt#sha256={hashlib.sha256(b'To be').hexdigest()}"
    monkeypatch.setattr(files, "SHAKESPEARE_URL", url)
    assert read_documents("shakespeare") == ["To be"]


def test_a_run_resumes_from_its_url_in_another_directory(
    server, run_script, run_with_signal, monkeypatch, tmp_path
):
    server.files["/a.txt"] = make_text().encode()
    flags = [*QUICK_FLAGS, "--data", f"{server.url}/a.txt", "--steps", 5]
    run_script("train", *flags, "--out", "whole")
    run_with_signal("train", *flags, "--out", "resumed")
    shutil.rmtree("cache")
    monkeypatch.chdir("whole")
    run_script("train", "--resume", tmp_path / "resumed")
    assert_same_tensors("model.safetensors", tmp_path / "resumed/model.safetensors")


def test_prompts_and_questions_are_read_from_urls(server, run_script, trained_runs):
    server.files = {"/a.txt": b"The cat\n", "/law/test.csv": b"Why?,w,x,y,z,A\n"}
    server.files["/art/test.csv"] = server.files["/dev.csv"] = b"How?,w,x,y,z,B\n"
    flags = ["--ckpt", trained_runs["llama"]]
    for flag in "--prompt-file", "--prompts-file":
        assert "The cat" in run_script("sample", *flags, flag, f"{server.url}/a.txt").stdout
    flags += ["--data", f"{server.url}/law/test.csv", f"{server.url}/art/test.csv", "--json"]
    result = run_script("evaluate", *flags, "--shots", 1, "--shots-data", f"{server.url}/dev.csv")
    assert json.loads(result.stdout)["subjects"].keys() == {"law", "art"}


def test_a_hub_file_comes_from_the_mirror_and_then_from_the_hub_cache(server, tmp_path):
    server.files["/datasets/me/set/resolve/main/data/a.jsonl"] = JSONL_TEXT.encode()
    server.files["/datasets/me/set/resolve/v1/b.txt"] = b"First version"
    names = ["hf://datasets/me/set/data/a.jsonl", "hf://datasets/me/set@v1/b.txt"]
    code = f"""if True:
        import json, pocketlm
        print(json.dumps([text for _, text in pocketlm.read_documents({names})]))
        for name in "hf://datasets/me/set/absent.txt", "hf://me/set":
            try:
                list(pocketlm.read_documents(name))
            except pocketlm.UserError as error:
                print(error)
    """
    # A new process, as huggingface_hub reads its settings when it is imported.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hub")}
    for _ in range(2):
        output = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=ROOT)
        documents, absent, malformed = output.decode().splitlines()
        assert json.loads(documents) == [*DOCUMENTS, "First version"]
        assert "404" in absent and "expected hf://datasets/OWNER" in malformed
        server.files.clear()


def make_documents(generator):
    """Return a few groups of documents, each of another typical size, some of them duplicated."""
    documents = []
    for _ in range(generator.randint(1, 3)):
        size = generator.choice([3, 30, 300, 3000, 80_000])
        for _ in range(min(generator.choice([1, 2, 20, 300]), 200_000 // size)):
            length = generator.randint(size // 2, size)
            documents += [generator.randbytes(length).hex()] * generator.choice([1, 1, 1, 3])
    return [*documents, generator.randbytes(2000).hex()]


@pytest.mark.parametrize("seed", range(4))
def test_the_validation_fraction_is_near_val_share_for_any_document_sizes(seed):
    generator = random.Random(seed)
    for _ in range(10):
        documents, val_share = make_documents(generator), generator.choice([0.02, 0.1, 0.5])
        Path("a.txt").write_text(END_OF_TEXT.join(documents))
        lengths = {False: 0, True: 0}
        for is_validation, text in open_corpus("a.txt", val_share=val_share).read_chunks():
            lengths[is_validation] += len(text.replace(END_OF_TEXT, ""))
        assert sum(lengths.values()) == sum(map(len, documents))
        assert val_share / 2 <= lengths[True] / sum(lengths.values()) <= 2 * val_share


@pytest.mark.parametrize("seed", range(6))
def test_gzip_changes_neither_tokens_nor_split_nor_the_size_cap(seed, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_VALIDATION_BYTES", 2000)
    documents = make_documents(random.Random(seed))
    if seed % 2:
        path = Path(write_records("a.jsonl", [{"text": text} for text in documents]))
    else:
        (path := Path("a.txt")).write_text(END_OF_TEXT.join(documents))
    Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    plain, compressed = (open_corpus(name) for name in (str(path), f"{path}.gz"))
    assert plain.read_sample() == compressed.read_sample()  # and therefore the tokenizer
    chunks = list(plain.read_chunks())
    assert chunks == list(compressed.read_chunks())
    validation = "".join(text for is_validation, text in chunks if is_validation)
    assert 0 < len(validation.replace(END_OF_TEXT, "")) <= 2000 + len(documents)


def test_the_tokenizer_sample_is_exactly_the_training_text_of_a_small_corpus():
    documents = [*(f"record {n}." for n in range(300)), make_text()]
    Path("a.txt").write_text(END_OF_TEXT.join(documents))
    assert open_corpus("a.txt").read_sample() == prepare_corpus("a.txt")[0].replace(
        END_OF_TEXT, "\n"
    )


@pytest.mark.parametrize(
    ("text", "val_share"), [(make_text(), 0), ("A short text.", 0.1)], ids=["zero", "short"]
)
def test_all_text_is_trained_on_without_a_split(text, val_share, caplog):
    Path("a.txt").write_text(text)
    assert prepare_corpus("a.txt", val_share=val_share)[:2] == (END_OF_TEXT + text, "")
    assert ("too short" in caplog.text) == bool(val_share)


def test_columns_join_keys_and_lists_of_lines():
    poem = {"title": "春", "author": "某", "paragraphs": ["春风吹过小桥，", "桥下流水清。"]}
    write_records("a.json", [poem, {"title": None, "paragraphs": []}])
    assert read_documents("a.json", columns=["text=title,paragraphs"]) == [
        "春\n春风吹过小桥，\n桥下流水清。"
    ]


def test_a_corpus_lists_metadata_once_and_rejects_other_prose(run_script):
    rows = [f"{n},https://example.org/{n},The life and times of cat {n},A cat." for n in range(50)]
    Path("a.csv").write_text("\n".join(["Export of March", "id,url,title,text", *rows]))
    stderr = run_script("train", *QUICK_FLAGS, "--steps", 1, "--data", "a.csv").stderr
    assert (
        stderr.count("the header is on line 2") == stderr.count("Unused keys: id, title, url") == 1
    )
    write_records("a.jsonl", [{"text": "A story.", "summary": "A cat sees a dog and runs."}])
    with pytest.raises(UserError, match="text=text,summary, or add --columns ignore=summary"):
        read_documents("a.jsonl")


def test_a_json_table_of_prose_in_a_directory_needs_a_text_column(run_expecting_error):
    message = run_expecting_error("train", *QUICK_FLAGS, "--data", CASES / "json_corpus")
    assert re.search("stories.json.*story.*source.*--columns", message)
    training, *_ = prepare_corpus(CASES / "json_corpus", columns=["text=story"], val_share=0)
    assert "A fox found a red kite" in training and "The baker woke" in training


def test_a_package_json_is_skipped_and_named(caplog):
    caplog.set_level(logging.INFO)
    Path("index.js").write_text("let a = 1")
    package = {"name": "a", "description": "A small tool that sorts the lines of a file."}
    Path("package.json").write_text(json.dumps(package, indent=2))
    assert read_documents(".") == ["let a = 1"] and "package.json" in caplog.text


def test_a_title_file_and_chapters_give_a_bounded_validation_fraction():
    Path("00.txt").write_text("A Title")
    for number in range(1, 22):
        Path(f"{number:02}.txt").write_text(make_text(200, seed=number))
    training, validation = prepare_corpus(".")[3]
    assert 0.05 <= len(validation) / (len(training) + len(validation)) <= 0.2


def test_a_gzipped_corpus_has_the_same_split_and_size_cap(monkeypatch):
    monkeypatch.setattr(corpus, "MAX_VALIDATION_BYTES", 500)
    Path("a.txt").write_text(make_text(seed=7))
    Path("a.txt.gz").write_bytes(gzip.compress(Path("a.txt").read_bytes()))
    texts = prepare_corpus("a.txt")[:2]
    assert texts == prepare_corpus("a.txt.gz")[:2] and len(texts[1]) <= 501 + len(END_OF_TEXT)


def test_validation_text_is_never_trained_on_and_a_file_counts_once():
    for name, seed in ("a.txt", 1), ("copy.txt", 1), ("b.txt", 2):
        Path(name).write_text(make_text(20, seed))
    for name in "a.txt", "copy.txt":
        with pytest.raises(UserError, match="no text left to train on"):
            prepare_corpus("a.txt", val_data=[name])
    training, *_ = prepare_corpus("a.txt", "b.txt", "./b.txt", val_data=["copy.txt"])
    assert training == END_OF_TEXT + make_text(20, 2)


def test_a_file_edited_during_tokenization_is_not_cached(monkeypatch):
    text, tokenizer = make_text(seed=11), create_tokenizer(train_bpe("", 0))
    Path("a.txt").write_text(text)
    read_calls = []

    def read_blocks(corpus, path, original=Corpus.read_blocks):
        read_calls.append(1)
        if len(read_calls) == 2:  # the first pass plans the split, and the second tokenizes
            path.write_text("Edited. " * 50)
        return original(corpus, path)

    monkeypatch.setattr(Corpus, "read_blocks", read_blocks)
    with pytest.raises(UserError, match="a.txt changed"):
        prepare_corpus("a.txt", tokenizer=tokenizer, val_share=0)
    Path("a.txt").write_text(text)
    assert prepare_corpus("a.txt", tokenizer=tokenizer, val_share=0)[0] == END_OF_TEXT + text


@pytest.mark.parametrize("suffix", ["train", "val", "json"])
def test_a_truncated_cache_file_is_rebuilt(monkeypatch, suffix):
    monkeypatch.setenv("POCKETLM_CACHE", "cache")
    Path("a.txt").write_text(make_text())
    expected = prepare_corpus("a.txt")[:2]
    for path in Path("cache").glob(f"*.{suffix}"):
        os.truncate(path, path.stat().st_size // 4 * 2)
    assert prepare_corpus("a.txt")[:2] == expected


def test_the_cache_evicts_the_least_recently_used_entries(monkeypatch):
    monkeypatch.setenv("POCKETLM_CACHE", "cache")
    monkeypatch.setenv("POCKETLM_CACHE_LIMIT_GB", "0.00005")  # two entries of 20 kB
    tokenizer, paths = create_tokenizer(train_bpe("", 0)), {}
    for letter in "abac":
        for path in Path("cache").glob("*"):  # independent of the file system's time resolution
            os.utime(path, (0, path.stat().st_mtime - 10))
        Path("a.txt").write_text(f"{letter} " * 5000)
        paths[letter] = Path(prepare_corpus("a.txt", tokenizer=tokenizer)[3][0].filename)
    assert [letter for letter, path in paths.items() if path.exists()] == ["a", "c"]
    assert sum(path.stat().st_size for path in Path("cache").iterdir()) <= 50_000


@pytest.mark.skipif(os.name == "nt", reason="symbolic links need a privilege")
def test_a_symbolic_link_to_a_directory_is_followed_once():
    for name in "corpus", "other":
        Path(name).mkdir()
        Path(name, "a.txt").write_text(name)
    for link, target in ("corpus/one", "other"), ("corpus/two", "other"), ("other/cycle", "corpus"):
        Path(link).symlink_to(Path(target).absolute())
    assert read_documents("corpus") == ["corpus", "other"]


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("Before <script>after <b>bold</b> end", "Before after bold end"),
        ("Before <script>let a</script>after", "Before after"),
        ("Before <!-- after", "Before <!-- after"),
        ("a<b and c>d", "a<b and c>d"),
        ("if a<b then c", "if a<b then c"),
        ("vector<int> and AT&T", "vector<int> and AT&T"),
        ("a <script> b " * 3, "a b a b a b "),
        ("i<n and j=2>k", "i<n and j=2>k"),
        ("<think>a</think> <x-y id='1'>b</x-y>", "<think>a</think> b"),
        ("<p><![CDATA[a]]></p>", "a\n"),
        ("1 </ 2 > 3", "1 </ 2 > 3"),
        ("a <![b]> c", "a <![b]> c"),
    ],
)
def test_clean_loses_no_text(html, expected):
    Path("a.html").write_text(html)
    assert read_documents("a.html", clean=True) == [expected]
