"""Assign a record's keys to roles, and decide whether a key without a role can be dropped."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pocketlm.errors import UserError
from pocketlm.progress import logger

# The keys that have each role by default. All prompt keys that are present are joined, in this
# order. For any other role, the first key that is present applies.
DEFAULT_KEYS = {
    "messages": "messages conversations conversation".split(),
    "system": "system system_prompt system_message".split(),
    "history": ["history"],
    "prompt": "instruction prompt context question query problem input inputs".split(),
    "context": [],
    "choices": [],
    "answer": "output completion answer response solution target targets".split(),
    "reasoning": ["reasoning_content", "reasoning"],
    "chosen": ["chosen", "chosen_response"],
    "rejected": ["rejected", "rejected_response"],
    "tools": ["tools", "functions"],
    "label": "label kto_tag is_correct correct".split(),
    "text": ["text"],
    "ignore": [],
}
Record = dict[str, Any]
Roles = dict[str, list[str]]  # role -> keys


class RecordError(Exception):
    """A malformed record. `read_records` adds its source location."""


def normalize_record(record: Record) -> Record:
    """Lowercase the keys, and replace null, or the NaN that pandas writes, with an empty string."""
    return {
        key.strip().lower(): "" if value is None or value != value else value
        for key, value in record.items()
    }


def is_message(value: Any) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "tool_calls"})


class ColumnMapping:
    """The roles of the keys, and what has been seen of them in the files of one command."""

    def __init__(self, assignments: Sequence[str] = (), default_keys: Roles = DEFAULT_KEYS) -> None:
        self.default_keys = default_keys
        self.assigned: Roles = {}
        for assignment in assignments:  # from --columns, such as "prompt=title,body"
            role, _, keys = assignment.lower().partition("=")
            if role not in default_keys or not keys.strip():
                roles = ", ".join(default_keys)
                raise UserError(f"--columns {assignment} is not ROLE=KEY; the roles are {roles}")
            names = [*self.assigned.get(role, []), *map(str.strip, keys.split(","))]
            self.assigned[role] = list(dict.fromkeys(names))
        self.assigned_keys = {key for keys in self.assigned.values() for key in keys}
        self.known_keys = self.assigned_keys.union(*default_keys.values())
        self.seen_keys: set[str] = set()
        self.unused_keys: set[str] = set()
        self.is_read_differently = False  # whether version 0.2.0 trained on other data
        self.logged_messages: set[str] = set()
        self.role_cache: dict[tuple[str, ...], Roles] = {}

    def get_roles(self, record: Iterable[str]) -> Roles:
        """Return the keys of `record` that each role has, omitting roles that have none."""
        keys = tuple(record)
        if keys not in self.role_cache:
            self.seen_keys.update(keys)
            roles = {role: self.select_keys(role, keys) for role in self.default_keys}
            self.role_cache[keys] = {role: found for role, found in roles.items() if found}
        return self.role_cache[keys]

    def select_keys(self, role: str, keys: Sequence[str]) -> list[str]:
        if role in self.assigned:
            return [key for key in self.assigned[role] if key in keys]
        found = [k for k in self.default_keys[role] if k in keys and k not in self.assigned_keys]
        return found if role == "prompt" else found[:1]

    def check_assigned_keys_exist(self) -> None:
        required = self.assigned_keys - set(self.assigned.get("ignore", ()))
        if missing := sorted(required - self.seen_keys):
            found = ", ".join(sorted(self.seen_keys)) or "none"
            raise UserError(
                f'--columns names "{missing[0]}", which no record has; the keys are {found}'
            )

    def log_once(self, message: str) -> None:
        """Log each distinct `message` once, although a corpus is read several times."""
        if message not in self.logged_messages:
            self.logged_messages.add(message)
            logger.info(message)

    def report_unused(self) -> None:
        if self.unused_keys:
            self.log_once(f"Unused keys: {', '.join(sorted(self.unused_keys))}")


METADATA_KEY = re.compile(
    r"(.*[_.-])?(id|uuid|url|path|(sub)?category|categories|tags?|keywords|title|authors?|date"
    r"|licen[cs]e|copyright|timestamp|model|lang|language|meta|metadata|scores?|rating)"
)
# These name a record's origin or topic, unless they hold a sentence, such as one to translate.
DESCRIPTION_KEY = re.compile(r"(.*[_.-])?(source|task|topic|subject)")
# These are part of the example however short they are.
CONTENT_KEYS = {*DEFAULT_KEYS["prompt"], "text", "choices", "options"}
MEDIA_KEYS = {"image", "images", "image_url", "audio", "audios", "video", "videos"}

SENTENCE_END = re.compile(r"\w\s+\w+[.?!](\s|$)|[。？！]")
PROSE = re.compile(
    r"\S(\s+\S+){5}"  # six words
    r"|\w \w+ \w+[.?!]|[\u3400-\u9fff][。？！]"  # a short sentence
    r"|[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff，。]{12}"  # Thai, Japanese or Chinese
)
TEMPLATE_MARKER = re.compile(r"### ?\w+|\[INST\]|<\|\w+\|>")


def iterate_strings(value: Any) -> Iterator[str]:
    """Yield the strings nested in `value`, except the role names of messages."""
    stack = [value]
    while stack:
        if isinstance(item := stack.pop(), str):
            yield item
        elif isinstance(item, list):
            stack += item
        elif isinstance(item, dict):
            stack += [nested for key, nested in item.items() if key not in ("role", "from", "type")]


def is_prose(text: str) -> bool:
    return bool(PROSE.search(text, 0, 2000))


def is_formatted_copy(text: str, question: str, answer: str) -> bool:
    """Whether `text` is the example in a prompt template, as Alpaca's `text` key is."""
    question, answer = question.strip().partition("\n")[0], answer.strip().partition("\n")[0]
    if not question or question not in text:
        return False
    has_answer = text.endswith(answer) or (is_prose(answer) and answer in text)
    return has_answer or bool(TEMPLATE_MARKER.search(text))


def is_ambiguous(key: str, value: Any, used_texts: Sequence[str], question: str) -> bool:
    """Whether `value` may be content that the example lacks. `used_texts` end with the answer."""
    if key in MEDIA_KEYS or METADATA_KEY.fullmatch(key):
        return key in MEDIA_KEYS and bool(value)
    is_content = key in CONTENT_KEYS or (isinstance(value, list) and any(map(is_message, value)))
    for text in iterate_strings(value):
        text = text.replace("\r\n", "\n").strip()
        is_label = DESCRIPTION_KEY.fullmatch(key) and not SENTENCE_END.search(text)
        if not (is_content or is_prose(text)) or is_label or any(text in u for u in used_texts):
            continue
        if not is_formatted_copy(text, question, used_texts[-1]):
            return True
    return False


def check_unused_keys(
    unused: Record, columns: ColumnMapping, used_texts: Sequence[str], question: str = ""
) -> None:
    """Add the keys to `columns.unused_keys`, or raise RecordError if any is ambiguous."""
    keys = [key for key in unused if key not in columns.assigned.get("ignore", ())]
    columns.unused_keys.update(keys)
    if not (ambiguous := [k for k in keys if is_ambiguous(k, unused[k], used_texts, question)]):
        return
    key, hint = ambiguous[0], f"add --columns ignore={','.join(ambiguous)}"
    if key in MEDIA_KEYS:
        raise RecordError(f'the key "{key}" holds media, but only text is supported; {hint}')
    if not key.startswith("messages."):  # a key inside a message cannot be given a role
        text_keys = ",".join(columns.assigned.get("text", ["text"]))
        assignment = f"context={key}" if question else f"text={text_keys},{key}"
        hint = f"assign it a role, as in --columns {assignment}, or {hint}"
    raise RecordError(f'the key "{key}" holds text that would be dropped; {hint}')
