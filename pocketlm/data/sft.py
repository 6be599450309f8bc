"""Tokenize records into examples whose loss mask covers the assistant's answers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from pocketlm.data.records import ParsedRecord
from pocketlm.errors import UserError
from pocketlm.progress import ProgressBar, logger
from pocketlm.tokenization.chat_template import ChatTemplate
from pocketlm.tokenization.messages import Message, Tool
from pocketlm.tokenization.tokenizer import Tokenizer


@dataclass(slots=True)
class TokenizedSequence:
    tokens: np.ndarray  # (T,) int32
    loss_mask: bytes  # (T,): 1 where the token is a training target

    @classmethod
    def from_lists(cls, tokens: Sequence[int], loss_mask: Sequence[int]) -> "TokenizedSequence":
        return cls(np.fromiter(tokens, np.int32, len(tokens)), bytes(loss_mask))

    def get_prompt(self) -> list[int]:
        return self.tokens[: self.loss_mask.index(1)].tolist()


@dataclass(slots=True, eq=False)
class Example:
    """One record. Its sequences are always packed into the same row."""

    sequences: list[TokenizedSequence]
    record: ParsedRecord | None = None


def tokenize_conversation(
    template: ChatTemplate, messages: list[Message], tools: Sequence[Tool], start: int, context: int
) -> list[tuple[list[int], bytes]]:
    """Return (tokens, loss mask) for the answers from index `start` on.

    That is one sequence, unless the template rewrites earlier turns, as Qwen3's does.
    """
    sequences: list[tuple[list[int], bytes]] = []
    for index in range(start, len(messages)):
        if messages[index]["role"] == "assistant" and "weight" not in messages[index]:
            prompt, answer = template.encode_turn(messages[: index + 1], tools)
            is_continuation = sequences and prompt[: len(sequences[-1][0])] == sequences[-1][0]
            mask = sequences.pop()[1] if is_continuation else b""
            mask = mask.ljust(len(prompt), b"\0") + b"\1" * len(answer)
            sequences.append((prompt + answer, mask))
            if len(prompt) > context:  # later turns would be truncated anyway
                break
    return sequences


def tokenize_text(tokenizer: Tokenizer, text: str) -> tuple[list[int], bytes]:
    """Return (tokens, loss mask). Special tokens are allowed, as `text` may be preformatted."""
    tokens = tokenizer.encode(text, allow_special=True)
    # A model that has a BOS token needs it. For any other, any special token can start a text.
    start_tokens = tokenizer.decode(tokenizer.bos_token_ids) or tuple(tokenizer.special_tokens)
    if not text.startswith(start_tokens):
        tokens.insert(0, tokenizer.start_token_id)
    stop_tokens = tuple(tokenizer.decode([id]) or "\0" for id in tokenizer.stop_token_ids)
    if not text.rstrip().endswith(stop_tokens) or len(tokens) == 1:
        tokens.append(tokenizer.eos_token_id)
    return tokens, b"\0" + b"\1" * (len(tokens) - 1)


def tokenize_record(
    template: ChatTemplate, record: ParsedRecord, context: int
) -> list[tuple[list[int], bytes]]:
    if record.text:
        return [tokenize_text(template.tokenizer, record.text)]
    if len(record.conversations) == 1:
        [messages] = record.conversations
        start = next(index for index, message in enumerate(messages) if message["role"] == "user")
        return tokenize_conversation(template, messages, record.tools, start, context)
    sequences, start = [], record.find_answer_start()
    for messages in record.conversations:  # the chosen and the rejected one
        sequences += tokenize_conversation(template, messages, record.tools, start, context)[-1:]
    return sequences


def has_omitted_text(template: ChatTemplate, record: ParsedRecord) -> bool:
    """Whether the template omits the content of a message with a tool call, as Llama 3's does."""
    messages = record.conversations[0] if record.conversations else []
    texts = [m["content"].strip() for m in messages if "tool_calls" in m and m["content"]]
    rendered = template.render(messages, record.tools).replace(template.escape, "") if texts else ""
    return any(text not in rendered for text in texts)


def create_example(
    template: ChatTemplate, record: ParsedRecord, context: int
) -> tuple[Example | None, bool]:
    """Return the example, unless no answer token fits in `context`, and whether it is truncated."""
    sequences, is_truncated = [], False
    for tokens, mask in tokenize_record(template, record, context):
        if len(tokens) > context + 1:  # the last token is only a target
            tokens, mask, is_truncated = tokens[: context + 1], mask[: context + 1], True
        if 1 in mask:
            sequences.append(TokenizedSequence.from_lists(tokens, mask))
    is_complete = len(sequences) >= max(1, len(record.conversations))
    return Example(sequences, record) if is_complete else None, is_truncated


def tokenize_records(
    records: list[ParsedRecord], template: ChatTemplate, context: int, is_model_limit: bool = False
) -> list[Example]:
    """`is_model_limit` tells whether `context` is the model's maximum rather than a flag's."""
    limit, hint = f"--context {context}", "raise --context"
    if is_model_limit:
        limit = f"the model's context of {context:,} tokens"
        hint = "shorten the prompts, or use another model"
    examples = []
    warnings: dict[str, list[str]] = defaultdict(list)  # warning -> source locations
    with ProgressBar("Tokenizing", len(records), "record") as progress:
        for record in records:
            try:
                example, is_truncated = create_example(template, record, context)
                if has_omitted_text(template, record):
                    warning = "have text beside a tool call, which the template omits"
                    warnings[warning].append(record.location)
            except UserError as error:
                raise UserError(f"{record.location}: {error}") from None
            if example:
                examples.append(example)
            if is_truncated or not example:
                outcome = "truncated" if example else "dropped, as no answer token fits"
                warnings[f"exceed {limit} and are {outcome}"].append(record.location)
            progress.update()
    if records and not examples:
        raise UserError(f"no answer begins within {limit}; {hint}")
    for warning, locations in warnings.items():
        counts = f"{len(locations):,} of {len(records):,}"
        logger.warning(f"{counts} examples {warning} (first: {locations[0]})")
    return examples


def format_example(example: Example, tokenizer: Tokenizer, truncate: bool = False) -> str:
    """Return the text of each sequence, with the trained parts in [[ ]]."""
    lines = []
    for sequence in example.sequences[:1] if truncate else example.sequences:
        line, pairs = "", zip(sequence.tokens.tolist(), sequence.loss_mask, strict=True)
        for is_trained, group in groupby(pairs, lambda pair: pair[1]):
            text = tokenizer.decode(token for token, _ in group)
            text = f"{text[:200]} ... {text[-200:]}" if truncate and len(text) > 400 else text
            line += f"[[{text}]]" if is_trained else text
        lines.append(line)
    return "\n".join(lines)
