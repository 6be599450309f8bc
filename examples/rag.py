"""Retrieval-augmented generation: rank passages with BM25, and answer from the best ones.

python -m examples.rag --documents notes/ --question "When is the exam?"
"""

import argparse
import io
import json
import logging
import math
import operator
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import regex

import pocketlm

Hit = dict[str, Any]  # keys: source, text, score

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_DOCUMENTS = [Path(__file__).parent.parent / name for name in ("README.md", "docs")]
CHUNK_LENGTH, CHUNK_OVERLAP = 800, 150  # characters
MAX_HITS, MAX_PROMPT_HITS, MAX_ANSWER_TOKENS = 5, 3, 128
K1, B = 1.2, 0.75  # BM25's term frequency saturation and length normalization
CHUNK_ID_MASK = 2**24 - 1  # the low bits of a key in the index

# Chinese and Japanese, and Thai, Lao, Khmer and Burmese, have no spaces between their words.
CJK, SOUTHEAST_ASIAN = r"\p{Han}\p{Hiragana}\p{Katakana}ー", r"\p{Line_Break=Complex_Context}"
CJK_PHRASE = regex.compile(f"[{CJK}]+")
SOUTHEAST_ASIAN_PHRASE = regex.compile(f"[{SOUTHEAST_ASIAN}]+")
WORD = regex.compile(rf"[^\W_{CJK}{SOUTHEAST_ASIAN}]+")
ASCII_WORD = re.compile("[a-z0-9]+")  # equivalent to WORD on normalized ASCII text, and faster


def normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def split_words(text: str) -> list[str]:
    return (ASCII_WORD if text.isascii() else WORD).findall(text)


def make_ngrams(text: str, n: int) -> list[str]:
    return [text[start : start + n] for start in range(max(len(text) - n + 1, 1))]


@lru_cache(maxsize=200_000)
def make_word_terms(word: str) -> tuple[str, ...]:
    return tuple(make_ngrams(f" {word} ", 4))


def make_phrase_terms(text: str) -> list[str]:
    terms = []
    for phrase in CJK_PHRASE.findall(text):  # most words have one or two characters
        terms += [*phrase, *map(operator.add, phrase, phrase[1:])]
    for phrase in SOUTHEAST_ASIAN_PHRASE.findall(text):
        terms += make_ngrams(phrase, 3)
    return terms


def tokenize_text(text: str) -> list[str]:
    """Character n-grams match inflected forms and compounds without a stemmer or a dictionary."""
    text = normalize_text(text)
    terms = list(chain.from_iterable(map(make_word_terms, split_words(text))))
    return terms if text.isascii() else terms + make_phrase_terms(text)


def split_into_chunks(text: str) -> Iterator[str]:
    """Yield overlapping chunks, so that a sentence split in one chunk is complete in the next."""
    start = 0
    while len(text) - start > CHUNK_LENGTH:
        limit = start + CHUNK_LENGTH
        space_index = text.rfind(" ", limit - CHUNK_OVERLAP, limit)
        end = limit if space_index < 0 else space_index
        yield text[start:end]
        start = max(text.find(" ", end - CHUNK_OVERLAP, end - 100) + 1, end - CHUNK_OVERLAP)
    yield text[start:]


def hash_terms(tokens: list[str]) -> np.ndarray:
    """A 40-bit hash replaces a vocabulary, which is slow with millions of Chinese bigrams."""
    return np.fromiter(map(hash, tokens), np.int64, len(tokens)) & ~CHUNK_ID_MASK


class BM25:
    """An inverted index, scored with Lucene's variant of BM25."""

    def __init__(self, token_lists: Iterable[list[str]]) -> None:
        # A key is a term's hash followed by a chunk id, so sorted keys group the chunks by term.
        keys = [hash_terms(tokens) | chunk_id for chunk_id, tokens in enumerate(token_lists)]
        lengths = np.array([len(chunk_keys) for chunk_keys in keys])
        self.length_norms = 1 - B + B * lengths / (lengths.mean() or 1)
        self.keys, self.term_frequencies = np.unique(np.concatenate(keys), return_counts=True)

    def compute_scores(self, query_tokens: list[str]) -> np.ndarray:
        """Return each chunk's score: the sum of idf · tf / (tf + K1 · length_norm) over terms."""
        scores = np.zeros(len(self.length_norms))
        for term_hash in hash_terms(query_tokens):
            start, end = self.keys.searchsorted([term_hash, term_hash | CHUNK_ID_MASK])
            chunk_ids, tf = self.keys[start:end] & CHUNK_ID_MASK, self.term_frequencies[start:end]
            idf = math.log(1 + (len(scores) - len(chunk_ids) + 0.5) / (len(chunk_ids) + 0.5))
            scores[chunk_ids] += idf * tf / (tf + K1 * self.length_norms[chunk_ids])
        return scores


def has_matching_word(question: str, text: str) -> bool:
    """Unrelated words share n-grams by chance, so `text` must contain 70% of a `question` word."""
    question, text = normalize_text(question), normalize_text(text)
    words = f" {' '.join(split_words(text))} "
    for word in (f" {word} " for word in split_words(question)):
        if any(part in words for part in make_ngrams(word, math.ceil(0.7 * len(word)))):
            return True
    return any(term in text for term in make_phrase_terms(question))


class Retriever:
    def __init__(self, documents: Iterable[tuple[Path, str]]) -> None:
        self.chunks = [
            (str(path), chunk) for path, text in documents for chunk in split_into_chunks(text)
        ]
        if not self.chunks:
            raise pocketlm.UserError("--documents contains only whitespace; give files with text")
        self.index = BM25(tokenize_text(text) for _, text in self.chunks)

    def find_hits(self, question: str) -> list[Hit]:
        scores = self.index.compute_scores(tokenize_text(question))
        hits = []
        for chunk_id in np.argsort(-scores, kind="stable")[: 2 * MAX_HITS]:
            source, text = self.chunks[chunk_id]
            if has_matching_word(question, text):
                hits.append({"source": source, "text": text, "score": float(scores[chunk_id])})
        return hits[:MAX_HITS]


def build_messages(question: str, hits: list[Hit]) -> list[dict[str, str]]:
    passages = "\n\n".join(hit["text"].strip() for hit in reversed(hits))  # the best comes last
    content = f"{passages}\n\nAnswer from the text above: {question}"
    return [{"role": "user", "content": content}]


def fit_to_context(model: pocketlm.LanguageModel, question: str, hits: list[Hit]) -> list[Hit]:
    """Drop the lowest-ranked hits, then truncate the top one, until prompt and answer fit."""
    context, hits = model.config.context, hits[:MAX_PROMPT_HITS]
    max_prompt_tokens = context - min(MAX_ANSWER_TOKENS, context // 4)
    while model.count_tokens(build_messages(question, hits)) > max_prompt_tokens:
        text = hits[0]["text"]
        if len(hits) == 1 and len(text) < 2:
            message = f"the question is too long for a context of {context:,} tokens; shorten it"
            raise pocketlm.UserError(message)
        hits = hits[:-1] or [hits[0] | {"text": text[: int(0.9 * len(text))]}]
    return hits


def print_answer(model: pocketlm.LanguageModel, question: str, hits: list[Hit]) -> None:
    hits = fit_to_context(model, question, hits)
    messages = build_messages(question, hits)
    remaining_tokens = model.config.context - model.count_tokens(messages)
    max_new_tokens = min(MAX_ANSWER_TOKENS, remaining_tokens)
    # A small model answers in its first paragraph, and greedy decoding then repeats itself.
    for text in model.stream(messages, temperature=0, max_new_tokens=max_new_tokens, stop="\n\n"):
        print(text, end="", flush=True)
    print("\nSources:", ", ".join(dict.fromkeys(hit["source"] for hit in hits)))


def read_questions() -> Iterator[str]:
    print("Type one question per line; Ctrl-C exits.", file=sys.stderr)
    yield from filter(None, map(str.strip, sys.stdin))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Answer questions about a directory of text.")
    parser.add_argument("--documents", nargs="+", help="files or directories (default: our docs)")
    parser.add_argument("--encoding", default="utf-8", help="encoding of the documents")
    parser.add_argument("--columns", nargs="+", help="keys of the records, as in text=title,body")
    parser.add_argument("--question", action="append", help="may repeat (default: standard input)")
    parser.add_argument("--ckpt", default=DEFAULT_MODEL, help="run, adapter or Hub model")
    parser.add_argument("--retrieve-only", action="store_true", help="print the hits as JSON")
    arguments = parser.parse_args(argv)
    for stream in sys.stdin, sys.stdout:
        if isinstance(stream, io.TextIOWrapper):  # on Windows, a pipe is not UTF-8 by default
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        paths = arguments.documents or DEFAULT_DOCUMENTS
        retriever = Retriever(
            pocketlm.read_documents(paths, encoding=arguments.encoding, columns=arguments.columns)
        )
        model = None
        for question in arguments.question or read_questions():
            hits = retriever.find_hits(question)
            if arguments.retrieve_only:
                print(json.dumps(hits, ensure_ascii=False), flush=True)
            elif hits:
                model = model or pocketlm.load_model(arguments.ckpt)
                print_answer(model, question, hits)
            else:
                print("Nothing in the documents matches the question.")
    except pocketlm.UserError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pocketlm").setLevel(logging.INFO)  # names the skipped files and keys
    main()
