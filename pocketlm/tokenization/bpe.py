"""Train a byte-level byte-pair encoding (BPE), and serialize it as a tokenizer.json.

The vocabulary starts with the 256 bytes, so any text can be encoded. Each merge then adds the
most frequent pair of adjacent tokens as a new token (Sennrich et al. 2016).
"""

import heapq
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

import regex

END_OF_TEXT = "<|endoftext|>"
# GPT-2's pre-tokenization: it splits text into words, and no token crosses a word boundary.
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
MAX_WORD_LENGTH = 48  # characters; training ignores the rest, which bounds the cost of a merge

# A tokenizer.json writes each byte as a printable character: itself, or a code point from 256 up.
UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
BYTE_TO_UNICODE = {byte: byte for byte in range(256)}
BYTE_TO_UNICODE |= {byte: 256 + index for index, byte in enumerate(UNPRINTABLE_BYTES)}


class Vocabulary:
    """Token id n is represented as chr(n), so a word is a string and a merge is `str.replace`."""

    def __init__(self) -> None:
        self.token_strings = [chr(BYTE_TO_UNICODE[byte]) for byte in range(256)]
        self.merges: dict[str, str] = {}  # pair of tokens -> merged token

    def __len__(self) -> int:
        return len(self.token_strings)

    def add_merge(self, pair: str) -> str:
        if pair not in self.merges:
            self.merges[pair] = chr(len(self))
            self.token_strings.append("".join(self.get_strings(pair)))
        return self.merges[pair]

    def get_strings(self, tokens: str) -> list[str]:
        return [self.token_strings[ord(token)] for token in tokens]


def train_bpe(text: str, merges: int, vocab_size: int | None = None) -> dict[str, Any]:
    """Learn a token for each character and `merges` more, or at most `vocab_size` in total."""
    vocabulary = Vocabulary()
    capacity = vocab_size - 1 if vocab_size else float("inf")  # one id is reserved for EOS

    # Multi-byte characters are merged first, so that a model need not generate Chinese byte by
    # byte. The file format requires at least one merge, so even ASCII text gets one character.
    character_counts = Counter(regex.sub(r"[\0-\x7f]+", "", text) or "é")
    character_tokens = {}
    for character, _ in character_counts.most_common():
        tokens = character.encode(errors="replace").decode("latin-1")  # one token per byte
        while len(tokens) > 1 and (tokens[:2] in vocabulary.merges or len(vocabulary) < capacity):
            tokens = vocabulary.add_merge(tokens[:2]) + tokens[2:]
        character_tokens[ord(character)] = tokens

    target_size = vocab_size - 1 if vocab_size and merges else len(vocabulary) + merges
    # A sample reveals the most frequent pairs. Only a large vocabulary needs the whole text.
    stride = max(1, len(text) // (200_000 + 200 * (target_size - len(vocabulary))))
    sample = "".join(text[start : start + 2000] for start in range(0, len(text), 2000 * stride))
    word_counts: Counter[str] = Counter()
    for word, count in Counter(regex.findall(GPT2_PATTERN, sample) if merges else []).items():
        word_counts[word[:MAX_WORD_LENGTH].translate(character_tokens)] += count
    learn_merges(list(word_counts), list(word_counts.values()), vocabulary, target_size)
    return serialize_vocabulary(vocabulary)


def learn_merges(
    words: list[str], counts: list[int], vocabulary: Vocabulary, target_size: int
) -> None:
    """Merge the most frequent pair repeatedly, recounting only the words that contain it."""
    pair_counts: dict[str, int] = defaultdict(int)
    word_indices: dict[str, list[int]] = defaultdict(list)  # pair -> the words that contain it
    for index, word in enumerate(words):
        for left, right in pairwise(word):
            pair_counts[left + right] += counts[index]
            word_indices[left + right].append(index)
    heap = [(-count, pair) for pair, count in pair_counts.items()]
    heapq.heapify(heap)

    while heap and len(vocabulary) < target_size:
        negative_count, pair = heapq.heappop(heap)
        if pair_counts[pair] < 2:  # a model cannot learn a token that occurs once
            continue
        if pair_counts[pair] != -negative_count:  # stale: earlier merges lowered the count
            heapq.heappush(heap, (-pair_counts[pair], pair))
            continue
        token, new_pairs = vocabulary.add_merge(pair), set()
        for index in set(word_indices.pop(pair)):
            old_word, words[index] = words[index], words[index].replace(pair, token)
            for left, right in pairwise(old_word):
                pair_counts[left + right] -= counts[index]
            for left, right in pairwise(words[index]):
                pair_counts[left + right] += counts[index]
                if token in (left, right):
                    word_indices[left + right].append(index)
                    new_pairs.add(left + right)
        for new_pair in new_pairs:
            heapq.heappush(heap, (-pair_counts[new_pair], new_pair))


def serialize_vocabulary(vocabulary: Vocabulary) -> dict[str, Any]:
    token_ids = {token: id for id, token in enumerate([*vocabulary.token_strings, END_OF_TEXT])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    eos_token = {"id": token_ids[END_OF_TEXT], "content": END_OF_TEXT, "special": True}
    eos_token |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    merges = [vocabulary.get_strings(pair) for pair in vocabulary.merges]
    return {
        "version": "1.0",
        "added_tokens": [eos_token],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": token_ids, "merges": merges},
    }
