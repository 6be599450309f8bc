"""Chat messages in the format of `apply_chat_template`, and Qwen's tags for tools and reasoning.

A message has a `role` (system, developer, user, assistant or tool) and a `content`. An assistant
message may add `reasoning_content`, `tool_calls`, and `weight: 0` to exclude it from the loss.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

Message = dict[str, Any]
Tool = dict[str, Any]  # a JSON schema of a function

THINK_START, THINK_END = "<think>\n", "\n</think>\n\n"
THINK_BLOCK = re.compile(r"(?s)\s*<think>(.*?)</think>\s*")
TOOL_CALL_BLOCK = re.compile(r"(?s)\s*<tool_call>(.*?)</tool_call>")


def make_user_message(instruction: str, input_text: str = "") -> Message:
    content = f"{instruction}\n{input_text}" if input_text else instruction
    return {"role": "user", "content": content}


def make_tool_call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the content of a leading <think> block, and the text after it."""
    match = THINK_BLOCK.match(text)
    return (match[1].strip(), text[match.end() :]) if match else ("", text)


def inline_reasoning(message: Message) -> Message:
    if not (reasoning := message.get("reasoning_content")):
        return message
    content = THINK_START + reasoning + THINK_END + message["content"]
    return message | {"content": content, "reasoning_content": ""}


def format_tool_calls(message: Message) -> str:
    """Return the content of `message`, followed by a <tool_call> block for each call."""
    calls = (dump_json(call["function"]) for call in message.get("tool_calls", []))
    blocks = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
    return "\n".join(filter(None, [message["content"], *blocks]))


def inline_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Rewrite tool definitions, calls and results as text, for a template without tools."""
    result: list[Message] = []
    previous_role = None
    for message in messages:
        if message["role"] == "tool":
            block = f"<tool_response>\n{message['content']}\n</tool_response>"
            earlier_blocks = [result.pop()["content"]] if previous_role == "tool" else []
            result.append(make_user_message("\n".join([*earlier_blocks, block])))
        elif "tool_calls" in message:
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            result.append(rest | {"content": format_tool_calls(message)})
        else:
            result.append(message)
        previous_role = message["role"]
    if tools:
        system_prompt = [result.pop(0)["content"]] if result[0]["role"] == "system" else []
        block = "\n".join(["<tools>", *map(dump_json, tools), "</tools>"])
        result.insert(0, {"role": "system", "content": "\n\n".join([*system_prompt, block])})
    return result


def parse_response(text: str, thinking: bool = False, has_tools: bool = False) -> Message:
    """Convert generated text to an assistant message. A malformed call stays in the content."""
    if thinking and "</think>" in text and "<think>" not in text:  # the prompt opened the block
        text = THINK_START + text
    if text.lstrip().startswith("<think>") and "</think>" not in text:  # cut off while reasoning
        text += THINK_END
    reasoning, content = split_reasoning(text)
    calls = []

    def extract_call(match: re.Match[str]) -> str:
        with suppress(ValueError, RecursionError):
            match json.loads(match[1]):
                case {"name": str(name), **call}:
                    if isinstance(arguments := call.get("arguments", call.get("parameters")), dict):
                        calls.append(make_tool_call(name, arguments))
                        return ""
        return match[0]

    if has_tools:
        content = TOOL_CALL_BLOCK.sub(extract_call, content)
        # Llama 3 writes a call as bare JSON.
        content = re.sub(r"(?s)\A\s*(?:<\|python_tag\|>)?(\{.*\})\s*\Z", extract_call, content)
    message = {"content": content.strip(), "reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": ""} | {k: v for k, v in message.items() if v}
