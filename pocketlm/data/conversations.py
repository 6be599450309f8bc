"""Convert a text, a transcript or a list of turns to messages, and assemble conversations."""

import json
import re
from typing import Any

from pocketlm.cli import as_list
from pocketlm.data.columns import Record, RecordError, normalize_record
from pocketlm.tokenization.messages import Message, dump_json, make_tool_call, split_reasoning

CALL_ALIASES = ["function_call", "tool_call"]  # in ShareGPT, the turn's content is the call
ROLE_ALIASES = {
    "system": ["system"],
    "developer": ["developer"],
    "user": "user human prompter input".split(),
    "assistant": "assistant gpt chatgpt bing bard bot model output".split() + CALL_ALIASES,
    "tool": "tool observation function ipython function_response tool_response".split(),
}
ROLES = {alias: role for role, aliases in ROLE_ALIASES.items() for alias in aliases}
WEIGHT_KEYS = "weight loss train loss_mask loss_weight".split()
EXAMPLE_MESSAGES = '[{"role": "user", "content": "..."}]'
TRANSCRIPT_TURN = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # as in Anthropic's HH-RLHF
TOOL_RESPONSE_BLOCK = re.compile(r"(?s)\s*<tool_response>\s*(.*?)\s*</tool_response>\s*")


def is_empty(value: Any) -> bool:
    return not value and isinstance(value, str | list | dict)  # 0 and false are values


def is_false(value: Any, name: str) -> bool:
    """Whether a weight or a label excludes its answer. An empty one does not."""
    text = str(value).strip().lower()
    if text not in ("false", "no", "0", "0.0", "true", "yes", "1", "1.0", ""):
        raise RecordError(f"{name} is {text[:40]!r}; use 1 or true to train, and 0 or false not to")
    return text in ("false", "no", "0", "0.0")


def convert_to_text(value: Any) -> str:
    """Accept a string, a number, a list of lines, or a list of OpenAI's content parts."""
    if isinstance(value, str):
        text = value.replace("\r\n", "\n").rstrip()
        # Leading blank lines and a single leading space are removed, but indentation is kept.
        return re.sub(r"\A(\n+| (?! ))", "", text) if text[:1].isspace() else text
    if isinstance(value, list) and all(isinstance(part, str | dict) for part in value):
        return "\n".join(map(convert_part_to_text, value)).rstrip()
    if isinstance(value, list | dict):
        raise RecordError(f"{str(value)[:40]} is not text; write it as a JSON string")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def is_text_part(part: Any) -> bool:
    keys = part.keys() if isinstance(part, dict) else ()
    return keys == {"type", "text"} or (keys == {"type", "value"} and part["type"] == "text")


def convert_part_to_text(part: str | dict[str, Any]) -> str:
    if isinstance(part, str):
        return convert_to_text(part)
    text = part.get("text", part.get("value") if part.get("type") == "text" else None)
    if not isinstance(text, str):
        kind = part.get("type") or str(part)[:40]
        raise RecordError(f"a content part is {kind}, but only text is supported; remove it")
    return convert_to_text(text)


def decode_json(value: Any, name: str) -> Any:
    """OpenAI's files and CSV cells store objects as JSON strings."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise RecordError(f"{name} is not valid JSON: {value[:40]!r}; correct it") from None


def parse_tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RecordError(f'the tool call {str(call)[:40]} has no "name"; add one')
    arguments = function.get("arguments") or function.get("parameters") or {}
    tool_call = make_tool_call(function["name"], decode_json(arguments, "arguments"))
    return tool_call | {"id": call["id"]} if call.get("id") else tool_call


def make_answer(content: str, reasoning: str = "") -> Message:
    """Move a leading <think> block to `reasoning_content`, so that it is rendered once."""
    if "</think>" in content:
        if "<think>" not in content and "\n</think>" in content:  # DeepSeek-R1's prompt opened it
            content = f"<think>{content}"
        block, content = split_reasoning(content)
        reasoning = block if reasoning in block else f"{reasoning}\n{block}".rstrip()
    message = {"role": "assistant", "content": content}
    return message | {"reasoning_content": reasoning} if reasoning else message


def pop_first(turn: Record, *keys: str) -> Any:
    """Remove and return the first value that `turn` has under one of `keys`, or ""."""
    return next((turn.pop(key) for key in keys if not is_empty(turn.get(key, ""))), "")


def parse_answer(content: Any, turn: Record) -> Message:
    reasoning = pop_first(turn, "reasoning_content", "reasoning", "thinking")
    message = make_answer(convert_to_text(content), convert_to_text(reasoning))
    if calls := decode_json(pop_first(turn, "tool_calls", "function_call") or [], "a tool call"):
        message["tool_calls"] = [parse_tool_call(call) for call in as_list(calls)]
    if is_false(pop_first(turn, *WEIGHT_KEYS), "a message's weight"):
        message["weight"] = 0
    return message


def parse_tool_results(content: Any, turn: Record) -> list[Message]:
    is_parts = isinstance(content, list) and all(map(is_text_part, content))
    is_json = isinstance(content, dict | list) and not is_parts
    text = dump_json(content) if is_json else convert_to_text(content)
    # Hermes's results are in Qwen's tags already, which a template would add again.
    has_only_blocks = text and not TOOL_RESPONSE_BLOCK.sub("", text)
    results = TOOL_RESPONSE_BLOCK.findall(text) if has_only_blocks else [text]
    names = {key: turn.pop(key) for key in ("name", "tool_call_id") if key in turn}
    return [{"role": "tool", "content": result} | names for result in results]


def parse_turn(turn: Record) -> list[Message]:
    """Consume the keys of `turn` that have a meaning, and return its messages."""
    if "role" not in turn and "from" not in turn:  # an exchange: {"human": ..., "assistant": ...}
        exchange = [{"role": alias, "content": turn.pop(alias)} for alias in ROLES if alias in turn]
        if not exchange:
            raise RecordError(f'a message has the keys {list(turn)} but no "role"; add one')
        return [message for part in exchange for message in parse_turn(part)]

    alias = str(pop_first(turn, "role", "from")).strip().lower()
    if alias not in ROLES:
        raise RecordError(f"the role {alias!r} is unknown; use {', '.join(ROLE_ALIASES)}")
    role, content = ROLES[alias], pop_first(turn, "content", "value", "text")
    if alias in CALL_ALIASES:
        turn["tool_calls"], content = content, ""
    if role == "assistant":
        return [parse_answer(content, turn)]
    if role == "tool":
        return parse_tool_results(content, turn)
    text = convert_to_text(content)
    return [{"role": role, "content": text}] if text or role == "user" else []


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and "\n\nAssistant:" in value and value.lstrip()[:6] == "Human:"


def split_into_turns(value: Any) -> list[Any]:
    """Return one dict per turn, for each way of writing a conversation."""
    if is_transcript(value):
        _, *parts = TRANSCRIPT_TURN.split(value)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        turns = [{"role": role, "content": content} for role, content in pairs]
        return turns if parts[-1].strip() else turns[:-1]  # a prompt ends with "Assistant:"
    if isinstance(value, str) and value.lstrip().startswith("["):  # a CSV cell
        value = decode_json(value, "the conversation")
    if isinstance(value, list) and all(isinstance(turn, str) for turn in value):  # LIMA
        return [{("user", "assistant")[index % 2]: text} for index, text in enumerate(value)]
    if isinstance(value, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in value):
        return [{"user": question or "", "assistant": answer or ""} for question, answer in value]
    return as_list(value)


def parse_messages(turns: list[Any], unused: Record) -> list[Message]:
    """Convert a conversation. The remaining keys of its turns go to `unused`, as messages.KEY."""
    messages = []
    for turn in turns:
        if not isinstance(turn, dict):
            raise RecordError(
                f"expected messages as in {EXAMPLE_MESSAGES}, not {turn!r:.40}; "
                "correct it, or give its key another role with --columns"
            )
        turn = normalize_record({key: value for key, value in turn.items() if value is not None})
        messages += parse_turn(turn)
        for key, remaining in turn.items():
            if not is_empty(remaining):
                name = f"messages.{key}"
                unused[name] = [*as_list(unused.get(name, [])), remaining]
    return messages


class SkippedRecord(Exception):
    """A well-formed record without a training target. The message is the reason."""


def join_messages(prompt: list[Message], continuation: list[Message]) -> list[Message]:
    """Append `continuation`, which may be a whole conversation that repeats the prompt."""
    if continuation[0]["role"] == "assistant":
        return prompt + continuation
    for index, message in enumerate(prompt):
        same_role = (other for other in continuation if other["role"] == message["role"])
        if any(message["content"].strip() in other["content"] for other in same_role):
            return prompt[:index] + continuation
    return prompt + continuation


def add_system_prompt(messages: list[Message], content: str) -> list[Message]:
    if not content or (messages and messages[0] == {"role": "system", "content": content}):
        return messages
    return [{"role": "system", "content": content}, *messages]


def get_first_question(messages: list[Message]) -> Message | None:
    return next((m for m in messages if m["role"] == "user" and m["content"]), None)


def trim_conversation(messages: list[Message]) -> list[Message]:
    """Drop what follows the last trained answer, or raise SkippedRecord if there is none."""
    if not (question := get_first_question(messages)):
        raise SkippedRecord("no user message")
    end, reason = 0, "no answer"
    for index in range(messages.index(question), len(messages)):
        message = messages[index]
        if message["role"] != "assistant":
            continue
        if "weight" in message:
            reason = "answer marked wrong"
        elif message["content"] or "tool_calls" in message:
            end = index + 1
        else:
            reason, message["weight"] = "empty answer", 0
    if not end:
        raise SkippedRecord(reason)
    return messages[:end]
