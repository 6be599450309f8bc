import gzip
import hashlib
import json
import logging
import random
from pathlib import Path

import numpy as np
import pytest

from helpers import CHINESE_TEXT, QUICK_FLAGS, make_text, write_records
from pocketlm.data import corpus, files, readers
from pocketlm.data.batch import get_step_indices
from pocketlm.data.columns import Columns
from pocketlm.data.corpus import Corpus
from pocketlm.data.pretraining import PretrainingData
from pocketlm.errors import UserError
from pocketlm.tokenization.bpe import END_OF_TEXT, train_bpe
from pocketlm.tokenization.tokenizer import create_tokenizer

DOCUMENTS = ["First line\nsecond line", "春风吹过小桥", 'a "quote", a comma']
RECORDS = [{"id": number, "text": text} for number, text in enumerate(DOCUMENTS)]
PLAIN_TEXT = END_OF_TEXT.join(DOCUMENTS)
JSONL_TEXT = "\n\n".join(map(json.dumps, RECORDS))


def read_documents(*names, encoding="utf-8", clean=False, columns=()):
    columns = Columns(columns)
    paths = files.find_text_files([*map(str, names)], encoding, columns)
    return "".join(Corpus(paths, encoding, clean, columns).read_segments()).split(END_OF_TEXT)[1:]


def prepare_corpus(*names, tokenizer=None, **settings):
    """Return the training text, the validation text, the tokenizer and the token files."""
    data = PretrainingData([*map(str, names)], **settings)
    tokenizer = tokenizer or data.train_tokenizer(255)
    token_files = data.tokenize(tokenizer)
    texts = [tokenizer.decode(np.fromfile(file.path, file.dtype).tolist()) for file in token_files]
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


def test_parquet():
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


def test_more_than_65536_tokens():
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
    sample = PretrainingData(["a.txt"], val_share=0).sample.strip()
    assert len(sample) <= 40_000 and set(sample) == set("abcdefgh")


def test_an_epoch_visits_each_item_once_in_a_new_order():
    items = [item for step in range(10) for _, item in get_step_indices(step, 50, 10, seed=0)]
    assert sorted(items[:50]) == sorted(items[50:]) == list(range(50))
    assert items[:50] != items[50:] and items[:50] != sorted(items[:50])


def test_targets_are_the_next_tokens_and_validation_is_complete_or_bounded(text_file):
    *_, tokenizer, (training, validation) = prepare_corpus(text_file)
    [batch] = training.get_training_batches(3, context=16, batch_size=4, grad_accum=1, seed=0)
    assert batch.tokens.shape == (4, 16) and (batch.tokens[:, 1:] == batch.targets[:, :-1]).all()
    targets = [
        id for b in validation.get_validation_batches(16, 4, 9999) for id in b.targets.flatten()
    ]
    assert targets == np.fromfile(validation.path, validation.dtype)[1:].tolist()
    assert (
        sum(batch.count_loss_terms() for batch in validation.get_validation_batches(16, 4, 64))
        == 64
    )


def test_shakespeare_is_downloaded_once_and_checked(monkeypatch, tmp_path):
    monkeypatch.setenv("POCKETLM_CACHE", "cache")
    monkeypatch.setattr(files, "SHAKESPEARE_URL", (tmp_path / "play.txt").as_uri())
    with pytest.raises(UserError, match="cannot fetch"):
        read_documents("shakespeare")
    Path("play.txt").write_bytes(b"To be")
    with pytest.raises(UserError, match="hash"):
        read_documents("shakespeare")
    monkeypatch.setattr(files, "SHAKESPEARE_SHA256", hashlib.sha256(b"To be").hexdigest())
    assert read_documents("shakespeare") == ["To be"]
    Path("play.txt").unlink()
    assert read_documents("shakespeare") == ["To be"]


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
        for is_validation, text in PretrainingData(["a.txt"], val_share=val_share).read_chunks():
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
    plain, compressed = (PretrainingData([name]) for name in (str(path), f"{path}.gz"))
    assert plain.sample == compressed.sample  # and therefore the tokenizer
    chunks = list(plain.read_chunks())
    assert chunks == list(compressed.read_chunks())
    validation = "".join(text for is_validation, text in chunks if is_validation)
    assert 0 < len(validation.replace(END_OF_TEXT, "")) <= 2000 + len(documents)


def test_the_tokenizer_sample_is_exactly_the_training_text_of_a_small_corpus():
    documents = [*(f"record {n}." for n in range(300)), make_text()]
    Path("a.txt").write_text(END_OF_TEXT.join(documents))
    assert PretrainingData(["a.txt"]).sample == prepare_corpus("a.txt")[0].replace(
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
