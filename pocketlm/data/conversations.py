"""Assemble messages into a conversation, and check that it has a training target."""

from pocketlm.tokenization.messages import Message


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
    for message in messages:
        if message["role"] == "user" and message["content"]:
            return message
    return None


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
