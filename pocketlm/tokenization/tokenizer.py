"""Text to token ids and back. A special token in text is ordinary text unless it is allowed."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import regex

from pocketlm.cli import as_list
from pocketlm.errors import UserError
from pocketlm.storage import read_json, write_json
from pocketlm.tokenization import backends
from pocketlm.tokenization.bpe import END_OF_TEXT

CHUNK_SIZE = 200_000  # characters encoded at once; tiktoken fails on a million consecutive spaces
LAST_WORD_END = regex.compile(r"(?r)\S(?= )|\p{L}(?=[^\p{L}\p{M}|_>])")


class Tokenizer:
    def __init__(
        self, spec: dict[str, Any], config: dict[str, Any], stop_token_ids: Iterable[int] = ()
    ) -> None:
        """`spec` is the content of a tokenizer.json, and `config` of a tokenizer_config.json."""
        self.spec, self.config = spec, config
        self.token_bytes = backends.get_token_bytes(spec)
        self.vocab_size = max(self.token_bytes) + 1
        added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self.special_tokens = {t["content"] for t in spec["added_tokens"] if t["special"]}
        longest_first = sorted(self.special_tokens, key=len, reverse=True)
        self.special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

        default_eos_id = next(iter(stop_token_ids), -1)
        self.eos_token_id = added.get(self.get_named_token("eos_token"), default_eos_id)
        self.eos_token = self.decode([self.eos_token_id])
        if self.eos_token not in self.special_tokens:
            raise UserError(
                "the tokenizer has no EOS token; set eos_token in tokenizer_config.json"
            )
        self.stop_token_ids = {self.eos_token_id, *stop_token_ids}
        self.bos_token_ids = backends.get_bos_token_ids(spec)  # empty except in Llama 2 and 3
        self.start_token_id = self.bos_token_ids[0] if self.bos_token_ids else self.eos_token_id
        self.separator_id = added.get(END_OF_TEXT, self.eos_token_id)  # between documents

        self.split_pattern = backends.get_split_pattern(spec)
        self.backend = (
            backends.TiktokenBackend(spec, self.token_bytes, self.split_pattern)
            if self.split_pattern
            else backends.TokenizersBackend(spec)
        )

    def get_named_token(self, key: str) -> str:
        token = self.config.get(key) or ""
        return token["content"] if isinstance(token, dict) else token

    def encode(self, text: str, allow_special: bool = False) -> list[int]:
        special_tokens = self.special_tokens if allow_special else set()
        if len(text) > CHUNK_SIZE:
            return self.encode_to_array(text, special_tokens).tolist()
        return self.backend.encode(replace_surrogates(text), special_tokens)

    def encode_to_array(self, text: str, special_tokens: set[str]) -> np.ndarray:
        chunks = split_into_chunks(replace_surrogates(text), CHUNK_SIZE)
        return np.concatenate([self.backend.encode_to_array(c, special_tokens) for c in chunks])

    def encode_documents(self, text: str) -> np.ndarray:
        """In a corpus, END_OF_TEXT separates documents, whatever the model's EOS token is."""
        if self.split_pattern and END_OF_TEXT in self.special_tokens and not self.bos_token_ids:
            return self.encode_to_array(text, {END_OF_TEXT})  # one call is much faster
        separator = np.array([self.separator_id, *self.bos_token_ids], np.uint32)
        documents = [self.encode_to_array(document, set()) for document in text.split(END_OF_TEXT)]
        return np.concatenate([part for ids in documents for part in (separator, ids)][1:])

    def decode_to_bytes(self, ids: Iterable[int]) -> bytes:
        return b"".join(self.token_bytes.get(id, b"") for id in ids)

    def decode(self, ids: Iterable[int]) -> str:
        return self.decode_to_bytes(ids).decode(errors="replace")

    @cached_property
    def byte_counts(self) -> np.ndarray:
        """The bytes of text per token id. Stop tokens are not text."""
        counts = np.array([len(self.token_bytes.get(id, b"")) for id in range(self.vocab_size)])
        counts[[id for id in self.stop_token_ids if id < self.vocab_size]] = 0
        return counts

    def save(self, directory: Path) -> None:
        # Under any other class name, transformers replaces parts of the file with its own rules.
        config = self.config | {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": self.eos_token,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        write_json(directory / "tokenizer.json", self.spec)
        write_json(directory / "tokenizer_config.json", config)


def replace_surrogates(text: str) -> str:
    """JSON allows lone surrogates, but UTF-8 does not."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def create_tokenizer(spec: dict[str, Any]) -> Tokenizer:
    """Wrap the result of `train_bpe`."""
    return Tokenizer(spec, {"eos_token": END_OF_TEXT})


def load_tokenizer(directory: Path, model_directory: Path | None = None) -> Tokenizer:
    """`model_directory` holds the configs that list stop tokens, if `directory` is an adapter."""
    spec = read_json(directory / "tokenizer.json")
    if not spec:
        raise UserError(f"{directory} has no tokenizer.json; save the model's fast tokenizer there")
    config = read_json(directory / "tokenizer_config.json")
    if (template_path := directory / "chat_template.jinja").exists():
        config["chat_template"] = template_path.read_text(encoding="utf-8-sig", errors="replace")
    stop_token_ids: list[int] = []
    for name in "config.json", "generation_config.json":
        path = (model_directory or directory) / name
        value = read_json(path).get("eos_token_id")
        ids = [] if value is None else as_list(value)
        if not all(isinstance(id, int) for id in ids):
            raise UserError(f"{path}: eos_token_id is {value!r}; set it to an integer or a list")
        stop_token_ids += ids
    try:
        return Tokenizer(spec, config, stop_token_ids)
    except (KeyError, TypeError, AttributeError) as error:
        message = f"{directory} has a malformed tokenizer ({error!r}); copy it from the model again"
        raise UserError(message) from None


def load_base_tokenizer(directory: Path) -> Tokenizer:
    """Load a vocabulary for a new model, without the chat template that it was not trained on."""
    tokenizer = load_tokenizer(directory)
    return Tokenizer(tokenizer.spec, {"eos_token": tokenizer.decode([tokenizer.separator_id])})


def split_into_chunks(text: str, max_length: int) -> Iterator[str]:
    """Split at word boundaries, which leaves the token ids unchanged."""
    start = 0
    while len(text) - start > max_length:
        word_end = LAST_WORD_END.search(text, start + max_length // 2, start + max_length)
        end = word_end.end() if word_end else start + max_length
        yield text[start:end]
        start = end
    yield text[start:]
