import json
from collections import Counter
from itertools import pairwise

import pytest
import regex

from helpers import (
    CHINESE_TEXT,
    EDGE_CASE_TEXTS,
    ROOT,
    SMOLLM,
    make_random_texts,
    make_text,
    require_pretrained,
)
from pocketlm.checkpoint.hub import locate_model
from pocketlm.tokenization.bpe import END_OF_TEXT, GPT2_PATTERN, train_bpe
from pocketlm.tokenization.tokenizer import (
    Detokenizer,
    Tokenizer,
    create_tokenizer,
    load_tokenizer,
    split_into_chunks,
)
from reference_models import TOKENIZER_KINDS, train_reference_tokenizer

TRAINING_TEXT = make_text(100) + CHINESE_TEXT * 3 + "".join(make_random_texts(200, seed=1))
TEXTS = EDGE_CASE_TEXTS + make_random_texts(400)
BPE_OPTIONS = {"bpe": (200, None), "char": (0, None), "fixed": (1, 400), "undersized": (1, 270)}


def assert_same_ids(tokenizer, oracle):
    for text in [*TEXTS, "a<|endoftext|> b <think>c</s>"]:
        expected = oracle.encode(text).ids
        assert tokenizer.bos_token_ids + tokenizer.encode(text, allow_special=True) == expected


@pytest.mark.parametrize("kind", BPE_OPTIONS)
def test_any_text_round_trips(kind):
    tokenizer = create_tokenizer(train_bpe(TRAINING_TEXT, *BPE_OPTIONS[kind]))
    for text in [*TEXTS, "never seen: Ω ж \0 \x7f", END_OF_TEXT]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("kind", BPE_OPTIONS)
def test_trained_tokenizers_match_the_tokenizers_library(kind):
    spec = train_bpe(TRAINING_TEXT, *BPE_OPTIONS[kind])
    oracle = pytest.importorskip("tokenizers").Tokenizer.from_str(json.dumps(spec))
    assert_same_ids(create_tokenizer(spec), oracle)


@pytest.mark.parametrize("name", ["gpt2", SMOLLM])
def test_pretrained_tokenizers_match_the_tokenizers_library(name):
    tokenizers = pytest.importorskip("tokenizers")
    directory = locate_model(require_pretrained(name)).directory
    tokenizer = load_tokenizer(directory)
    assert tokenizer.split_pattern  # so encoding uses tiktoken
    assert_same_ids(tokenizer, tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json")))
    assert tokenizer.decode(tokenizer.encode("a\x04b")) in ("a\x04b", "ab")  # SmolLM2 lacks 0x04


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_each_family_of_tokenizer_matches_the_tokenizers_library(kind):
    oracle = train_reference_tokenizer(kind, TRAINING_TEXT)
    tokenizer = Tokenizer(json.loads(oracle.to_str()), {"eos_token": "</s>"})
    assert bool(tokenizer.split_pattern) == (kind != "llama2")
    assert_same_ids(tokenizer, oracle)
    assert tokenizer.eos_token_id not in tokenizer.encode("by default, </s> is text")
    assert tokenizer.decode(tokenizer.encode("The 猫 😀")).strip() == "The 猫 😀"


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_special_tokens_count_as_such_in_a_corpus(kind):
    oracle = train_reference_tokenizer(kind, TRAINING_TEXT)
    oracle.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = Tokenizer(json.loads(oracle.to_str()), {"eos_token": "</s>"})
    lines = (ROOT / "tests/cases/chatml_corpus.jsonl").read_bytes().splitlines()
    documents = [json.loads(line)["text"] for line in lines]
    expected = [id for d in documents for id in [tokenizer.separator_id, *oracle.encode(d).ids]]
    for prefix in "", tokenizer.decode(tokenizer.bos_token_ids):  # BOS is never doubled
        corpus = "".join(END_OF_TEXT + prefix + document for document in documents)
        assert tokenizer.encode_documents(corpus).tolist() == expected


@pytest.mark.parametrize("token", ["<|im_end|>", "</s>", "[/INST]", "<｜end▁of▁sentence｜>"])
def test_a_chunk_never_ends_inside_a_special_token(token):
    text = f"春风，{token}" * 40
    for max_length in range(50, 80):
        assert sum(chunk.count(token) for chunk in split_into_chunks(text, max_length)) == 40


def test_each_merge_joins_a_most_frequent_pair():
    text = make_text(60) + "aaaa aaa aaaaa " * 5
    merges = train_bpe(text, 30)["model"]["merges"][1:]
    words = [
        " ".join(word.replace(" ", "Ġ").replace("\n", "Ċ"))
        for word in regex.findall(GPT2_PATTERN, text)
    ]
    assert len(merges) == 30
    for left, right in merges:
        counts = Counter(pair for word in words for pair in pairwise(word.split()))
        assert counts[left, right] == max(counts.values())
        pair = regex.compile(rf"(?<!\S){regex.escape(left)} {regex.escape(right)}(?!\S)")
        words = [pair.sub(left + right, word) for word in words]


def test_vocabulary_follows_the_text_unless_it_is_given():
    characters = create_tokenizer(train_bpe(CHINESE_TEXT, 0))
    assert len(characters.encode(CHINESE_TEXT)) == len(CHINESE_TEXT)
    assert create_tokenizer(train_bpe(TRAINING_TEXT, 1, 400)).vocab_size == 400
    assert create_tokenizer(train_bpe(TRAINING_TEXT, 1, 270)).vocab_size == 270


@pytest.mark.parametrize("text", ["".join(make_random_texts(300)), CHINESE_TEXT * 50])
def test_chunks_leave_the_tokens_unchanged(text):
    tokenizer = create_tokenizer(train_bpe(TRAINING_TEXT, 200))
    chunks = list(split_into_chunks(text, 100))
    assert max(map(len, chunks)) <= 100
    assert [id for chunk in chunks for id in tokenizer.encode(chunk)] == tokenizer.encode(text)


@pytest.mark.parametrize("character", " a\n春")
def test_a_very_long_run_of_one_character(character):
    text = character * 1_200_000
    tokenizer = create_tokenizer(train_bpe(text, 20))
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_streamed_text_has_whole_characters_and_ends_before_a_stop_string():
    tokenizer = create_tokenizer(train_bpe("ascii only", 0))
    detokenizer, parts = Detokenizer(tokenizer, ["###"]), []
    for token in tokenizer.encode("猫 # 😀## a###b"):
        if not detokenizer.is_stopped:
            parts.append(detokenizer.add_token(token))
    assert "".join(parts) == "猫 # 😀## a" and {"猫", "😀"} <= set(parts)
