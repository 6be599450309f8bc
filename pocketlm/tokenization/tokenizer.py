"""Text to token ids and back. A special token in text is ordinary text unless it is allowed."""

import codecs
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import regex
import tiktoken

from pocketlm.cli import as_list
from pocketlm.errors import UserError, import_optional
from pocketlm.storage import read_json, write_json
from pocketlm.tokenization.bpe import BYTE_TO_UNICODE, END_OF_TEXT, GPT2_PATTERN

Spec = dict[str, Any]  # the content of a tokenizer.json
Encoder = Callable[[str, bool], np.ndarray]  # (text, allow_special) -> token ids

# GPT-2's pattern, except that each digit is a separate word.
SMOLLM_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
UNICODE_TO_BYTE = {character: byte for byte, character in BYTE_TO_UNICODE.items()}
CHUNK_SIZE = 200_000  # characters encoded at once; tiktoken fails on a million consecutive spaces
# The excluded characters follow a letter inside special tokens, which must stay whole.
LAST_WORD_END = regex.compile(r"(?r)\S(?= )|\p{L}(?=[^\p{L}\p{M}|｜_▁>\]])")


def optimize_pattern(pattern: str) -> str:
    """Put the alternatives before the final lookahead in one atomic group.

    The matches stay the same, but tiktoken tries the group in one call, which is a third faster.
    """
    return re.sub(r"\A(.+)(\|\\s\+\(\?![^()]+\)\|\\s\+)\Z", r"(?>\1)\2", pattern)


def create_tiktoken_encoder(spec: Spec, token_bytes: dict[int, bytes], pattern: str) -> Encoder:
    added = {token["content"]: token["id"] for token in spec["added_tokens"]}
    not_special = {token["content"] for token in spec["added_tokens"] if not token["special"]}
    vocab_size, added_ids = max(token_bytes) + 1, set(added.values())
    # SmolLM2 has no token for some bytes. They get placeholder ids, which are then dropped.
    ranks = {bytes([byte]): vocab_size + byte for byte in range(256)}
    ranks |= {token: id for id, token in token_bytes.items() if id not in added_ids}
    encoding = tiktoken.Encoding(
        "pocketlm", pat_str=optimize_pattern(pattern), mergeable_ranks=ranks, special_tokens=added
    )

    def encode(text: str, allow_special: bool) -> np.ndarray:
        text = unicodedata.normalize("NFC", text) if spec.get("normalizer") else text
        allowed = encoding.special_tokens_set if allow_special else not_special
        ids = encoding.encode_to_numpy(text, allowed_special=allowed, disallowed_special=())
        return ids[ids < vocab_size]

    return encode


def create_tokenizers_encoder(spec: Spec) -> Encoder:
    """For what tiktoken cannot express, such as the SentencePiece vocabulary of Llama 2."""
    library = import_optional("tokenizers", "tokenizers", "this model's tokenizer")
    # A special token that is marked `normalized` would match only after a space.
    added = [t | {"normalized": False} if t["special"] else t for t in spec["added_tokens"]]
    content = json.dumps(spec | {"added_tokens": added, "truncation": None, "padding": None})
    with_special, without_special = (library.Tokenizer.from_str(content) for _ in range(2))
    without_special.encode_special_tokens = True  # that is, as ordinary text

    def encode(text: str, allow_special: bool) -> np.ndarray:
        tokenizer = with_special if allow_special else without_special
        return np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.uint32)

    return encode


def get_stages(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A component of a tokenizer.json is absent, one stage, or a Sequence of stages."""
    if component and component["type"] == "Sequence":
        return next(value for value in component.values() if isinstance(value, list))
    return [component] if component else []


def is_byte_token(token: str) -> bool:
    """SentencePiece's byte fallback writes a newline as <0x0A>."""
    return len(token) == 6 and token.startswith("<0x")


def get_token_bytes(spec: Spec) -> dict[int, bytes]:
    model = spec["model"]
    is_byte_level = any(stage["type"] == "ByteLevel" for stage in get_stages(spec.get("decoder")))
    if model.get("type", "BPE") != "BPE" or not (is_byte_level or model.get("byte_fallback")):
        raise UserError("this tokenizer is not supported; use a model with a byte-level BPE")

    def convert_token(token: str) -> bytes:
        if is_byte_level:
            return token.translate(UNICODE_TO_BYTE).encode("latin-1", errors="replace")
        if is_byte_token(token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    added = {token["id"]: token["content"].encode() for token in spec["added_tokens"]}
    return {id: convert_token(token) for token, id in model["vocab"].items()} | added


def get_bos_token_ids(spec: Spec) -> list[int]:
    for stage in get_stages(spec.get("post_processor")):
        if stage["type"] == "TemplateProcessing" and "SpecialToken" in stage["single"][0]:
            return stage["special_tokens"][stage["single"][0]["SpecialToken"]["id"]]["ids"]
    return []


def get_merges(spec: Spec) -> list[list[str]]:
    return [pair.split(" ") if isinstance(pair, str) else pair for pair in spec["model"]["merges"]]


def get_split_pattern(spec: Spec) -> str | None:
    """Return the pre-tokenization pattern, if tiktoken reproduces `spec` exactly with it."""
    vocab, added = spec["model"]["vocab"], spec["added_tokens"]
    merged_ids = [vocab[left + right] for left, right in get_merges(spec)]
    added_strings = sorted(token["content"] for token in added)
    if (
        merged_ids != sorted(merged_ids)  # tiktoken applies merges in the order of their ids
        or spec.get("normalizer") not in (None, {"type": "NFC"})
        or any(token["lstrip"] or token["rstrip"] or token["single_word"] for token in added)
        or any(longer.startswith(shorter) for shorter, longer in pairwise(added_strings))
    ):
        return None
    match get_stages(spec.get("pre_tokenizer")):
        case [*earlier_stages, {"type": "ByteLevel", "add_prefix_space": False} as last_stage]:
            match earlier_stages, last_stage.get("use_regex", True):
                case [], True:
                    return GPT2_PATTERN
                case [{"type": "Digits", "individual_digits": True}], True:
                    return SMOLLM_PATTERN
                case [{"behavior": "Isolated", "pattern": {"Regex": pattern}}], False:
                    return pattern
    return None


class Tokenizer:
    def __init__(
        self, spec: Spec, config: dict[str, Any], stop_token_ids: Sequence[int] = ()
    ) -> None:
        """`spec` is the content of a tokenizer.json, and `config` of a tokenizer_config.json."""
        self.spec, self.config = spec, config
        self.token_bytes = get_token_bytes(spec)
        self.vocab_size = max(self.token_bytes) + 1
        added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self.special_tokens = {t["content"] for t in spec["added_tokens"] if t["special"]}
        longest_first = sorted(self.special_tokens, key=len, reverse=True)
        self.special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

        eos_token = self.get_named_token("eos_token") or self.decode(stop_token_ids[:1])
        if eos_token not in self.special_tokens:
            raise UserError(
                f"the EOS token {eos_token!r} is not a special token in tokenizer.json; "
                "set eos_token in tokenizer_config.json to one"
            )
        self.eos_token, self.eos_token_id = eos_token, added[eos_token]
        self.stop_token_ids = {self.eos_token_id, *stop_token_ids}
        self.bos_token_ids = get_bos_token_ids(spec)  # empty except in Llama 2 and 3
        self.start_token_id = self.bos_token_ids[0] if self.bos_token_ids else self.eos_token_id
        self.separator_id = added.get(END_OF_TEXT, self.eos_token_id)  # between documents

        self.split_pattern = get_split_pattern(spec)
        if self.split_pattern:
            self.encode_chunk = create_tiktoken_encoder(spec, self.token_bytes, self.split_pattern)
        else:
            self.encode_chunk = create_tokenizers_encoder(spec)

    def get_named_token(self, key: str) -> str:
        token = self.config.get(key) or ""
        return token["content"] if isinstance(token, dict) else token

    def encode(self, text: str, allow_special: bool = False) -> list[int]:
        return self.encode_to_array(text, allow_special).tolist()

    def encode_to_array(self, text: str, allow_special: bool = True) -> np.ndarray:
        if not text.isascii():  # JSON allows lone surrogates, but UTF-8 does not
            text = text.encode(errors="replace").decode()
        chunks = split_into_chunks(text, CHUNK_SIZE)
        return np.concatenate([self.encode_chunk(chunk, allow_special) for chunk in chunks])

    def encode_documents(self, text: str) -> np.ndarray:
        """In a corpus, special tokens count as such, and END_OF_TEXT separates documents."""
        if self.split_pattern and END_OF_TEXT in self.special_tokens and not self.bos_token_ids:
            return self.encode_to_array(text)  # one call is much faster
        separator = np.array([self.separator_id, *self.bos_token_ids], np.uint32)
        text = text.replace(END_OF_TEXT + self.decode(self.bos_token_ids), END_OF_TEXT)  # one BOS
        documents = map(self.encode_to_array, text.split(END_OF_TEXT))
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


def create_tokenizer(spec: Spec) -> Tokenizer:
    """Wrap the result of `train_bpe`."""
    return Tokenizer(spec, {"eos_token": END_OF_TEXT})


def read_tokenizer_config(directory: Path) -> dict[str, Any]:
    config = read_json(directory / "tokenizer_config.json")
    if (path := directory / "chat_template.jinja").exists():
        config["chat_template"] = path.read_text(encoding="utf-8-sig", errors="replace")
    return config


def load_tokenizer(model_directory: Path, adapter_directory: Path | None = None) -> Tokenizer:
    """An adapter replaces its base's tokenizer or, without a tokenizer.json, overrides its keys."""
    adapter_directory = adapter_directory or model_directory
    has_spec = (adapter_directory / "tokenizer.json").exists()
    directory = adapter_directory if has_spec else model_directory
    if not (spec := read_json(directory / "tokenizer.json")):
        raise UserError(f"{directory} has no tokenizer.json; save the model's fast tokenizer there")
    config = read_tokenizer_config(directory) | read_tokenizer_config(adapter_directory)
    stop_token_ids: list[int] = []
    for name in "config.json", "generation_config.json":
        value = read_json(path := model_directory / name).get("eos_token_id")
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


class Detokenizer:
    """Buffers an incomplete UTF-8 character, and text that may be the start of a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, stop_strings: Sequence[str] = (), strip_space: bool = False
    ) -> None:
        """`strip_space` removes the space that the first token of an answer may start with."""
        self.tokenizer, self.strip_space = tokenizer, strip_space
        self.stop_strings = [stop for stop in stop_strings if stop]
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.buffer = ""
        self.is_stopped = False

    def add_token(self, token: int) -> str:
        """Return the text that is now final. A stop string is not part of the output."""
        text = self.buffer + self.decoder.decode(self.tokenizer.decode_to_bytes([token]))
        if self.strip_space and text:
            text, self.strip_space = text.removeprefix(" "), False
        if matches := [text.index(stop) for stop in self.stop_strings if stop in text]:
            self.is_stopped, self.buffer = True, ""
            return text[: min(matches)]
        partial_matches = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self.stop_strings)
        )
        end = next(partial_matches, len(text))
        self.buffer = text[end:]
        return text[:end]
