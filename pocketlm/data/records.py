"""Load instruction and preference records of any supported layout, and split them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from pocketlm.cli import as_list
from pocketlm.data.columns import ColumnMapping, Record, RecordError, check_unused_keys, is_message
from pocketlm.data.conversations import (
    ROLES,
    SkippedRecord,
    add_system_prompt,
    convert_to_text,
    decode_json,
    get_first_question,
    is_empty,
    is_false,
    is_transcript,
    join_messages,
    make_answer,
    parse_messages,
    split_into_turns,
    trim_conversation,
)
from pocketlm.data.files import find_record_files
from pocketlm.data.readers import read_records
from pocketlm.errors import UserError
from pocketlm.progress import logger
from pocketlm.storage import hash_text
from pocketlm.tokenization.messages import Message, Tool, make_user_message

Item = TypeVar("Item")
MAX_VALIDATION_EXAMPLES = 200


def contains_messages(value: Any) -> bool:
    return is_transcript(value) if isinstance(value, str) else any(map(is_message, as_list(value)))


class RecordParser:
    """Consume the values of one record by role. What remains in `unused` must be droppable."""

    def __init__(self, record: Record, columns: ColumnMapping) -> None:
        self.columns, self.keys = columns, list(record)
        self.unused = {key: value for key, value in record.items() if value or not is_empty(value)}
        self.declared_roles = columns.get_roles(record)  # including those whose value is empty
        self.roles = columns.get_roles(self.unused)

    def pop_values(self, role: str) -> list[Any]:
        return [self.unused.pop(key) for key in self.roles.get(role, ()) if key in self.unused]

    def pop_text(self, role: str) -> str:
        return "\n".join(filter(None, map(convert_to_text, self.pop_values(role))))

    def pop_messages(self, role: str) -> list[Message]:
        messages = []
        for value in self.pop_values(role):
            messages += parse_messages(split_into_turns(value), self.unused)
            if any("weight" in message or message["role"] == "tool" for message in messages):
                self.columns.is_read_differently |= "loss_weight" in str(value)
        return messages

    def pop_prompt(self, role: str) -> list[Message]:
        """Return the history, then the messages or the joined texts of `role`, with the context."""
        history, keys = self.pop_messages("history"), self.roles.get(role, [])
        if role == "messages" or (len(keys) == 1 and contains_messages(self.unused.get(keys[0]))):
            messages = self.pop_messages(role)
            if "context" in self.roles and (question := get_first_question(messages)):
                question["content"] += "\n" + self.pop_text("context")
            return history + messages
        texts = [*map(convert_to_text, self.pop_values(role) + self.pop_values("context"))]
        # Beside `instruction`, `prompt` often holds the same instruction in a template.
        if keys[:2] == ["instruction", "prompt"] and role not in self.columns.assigned:
            if texts[0] in texts[1]:
                self.unused["prompt"] = texts.pop(1)
        content = "\n".join(dict.fromkeys(filter(None, texts)))
        return [*history, make_user_message(content)] if content else history

    def pop_answer(self, role: str) -> list[Message]:
        """Return at least one message. An answer may be a whole conversation."""
        keys = self.roles.get(role, [])
        value = self.unused.get(keys[0], "") if len(keys) == 1 else ""
        if contains_messages(value):
            return self.pop_messages(role) or [make_answer("")]
        is_list = isinstance(value, list) and len(value) > 1 and isinstance(value[0], str)
        if is_list and role not in self.columns.assigned:
            raise RecordError(
                f'"{keys[0]}" is a list, which may hold alternative answers; keep one, '
                f"or join them as lines with --columns {role}={keys[0]}"
            )
        return [make_answer(self.pop_text(role), self.pop_reasoning() if role == "answer" else "")]

    def pop_reasoning(self) -> str:
        for key in self.roles.get("reasoning", ()):
            if str(self.unused.get(key)).lower() in ("on", "off", "true", "false"):  # only a flag
                self.mark_unused("reasoning")
        return self.pop_text("reasoning")

    def pop_tools(self, messages: list[Message]) -> tuple[Tool, ...]:
        values = self.pop_values("tools")
        for key in "messages.tools", "messages.functions":  # minimind's are in the system message
            values += as_list(self.unused.pop(key, []))
        if not values or any(
            m["role"] == "system" and "</tools>" in m["content"] for m in messages
        ):
            return ()  # Hermes's system prompt lists them already
        tools = [tool for value in values for tool in as_list(decode_json(value, "tools") or [])]
        if not all(isinstance(tool, dict) for tool in tools):
            raise RecordError("a tool must be a JSON schema; correct it, or ignore it in --columns")
        return tuple(tools)

    def pop_negative_label(self) -> bool:
        """Whether a label rejects the answer. By default 0 does not: it may be a class index."""
        for key in self.roles.get("label", ()):
            is_boolean = str(self.unused.get(key)).strip().lower() in ("true", "false")
            is_explicit = key in ("kto_tag", "is_correct") or "label" in self.columns.assigned
            if is_boolean or is_explicit:
                return is_false(self.unused.pop(key, ""), f'"{key}"')
        return False

    def mark_unused(self, *roles: str) -> None:
        """List the keys of `roles` as unused, whatever they hold."""
        for role in roles:
            for key in self.roles.get(role, ()):
                if self.unused.pop(key, None) is not None:
                    self.columns.unused_keys.add(key)

    def check_unused(self, messages: list[Message]) -> None:
        texts = [m[key] for m in messages for key in ("reasoning_content", "content") if key in m]
        question = get_first_question(messages) or {"content": ""}
        check_unused_keys(self.unused, self.columns, texts, question["content"])


class Layout(NamedTuple):
    """Where a record has its prompt and its answers. columns.py lists the keys of each role."""

    prompt_role: str
    answer_roles: tuple[str, ...] = ()


PLAIN_TEXT = Layout("text")
PAIR_ROLES = ("chosen", "rejected")
# In each table, the first layout whose roles the record has applies.
SFT_LAYOUTS = [
    Layout("messages", ("answer",)),  # a conversation, and its last answer under another key
    Layout("messages"),  # OpenAI, ShareGPT, UltraChat, Firefly
    Layout("prompt", ("answer",)),  # Alpaca, Dolly, OpenOrca, GSM8K
    Layout("text", ("answer",)),
    Layout("context", ("answer",)),
    PLAIN_TEXT,  # no template, and the loss covers all of it
]
PREFERENCE_LAYOUTS = [
    Layout("prompt", PAIR_ROLES),  # Orca DPO pairs, UltraFeedback
    Layout("messages", PAIR_ROLES),
    Layout("text", PAIR_ROLES),
    Layout("", PAIR_ROLES),  # HH-RLHF, minimind: each answer is a whole conversation
]


@dataclass(slots=True)
class ParsedRecord:
    """Holds one conversation, two for a preference pair (the chosen one first), or a text."""

    location: str
    conversations: list[list[Message]]
    tools: tuple[Tool, ...] = ()
    text: str = ""

    def find_answer_start(self) -> int:
        """Return the index of the first message in which the two sides of a pair differ."""
        pairs = list(zip(*self.conversations, strict=False))
        return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs) - 1)


def select_layout(parser: RecordParser, layouts: Sequence[Layout]) -> Layout | None:
    """The prompt must not be empty, but an answer may be. A role in --columns has priority."""
    if assigned := parser.columns.assigned.keys() - {"context"}:  # which only extends a prompt
        layouts = sorted(layouts, key=lambda layout: layout.prompt_role not in assigned)
        if "text" in assigned and assigned.isdisjoint(["prompt", "messages", "answer"]):
            layouts = sorted(layouts, key=lambda layout: layout != PLAIN_TEXT)
    for layout in layouts:
        if layout.prompt_role in parser.roles or not layout.prompt_role:
            if all(role in parser.declared_roles for role in layout.answer_roles):
                return layout
    return None


def explain_missing_layout(parser: RecordParser, is_preference: bool) -> Exception:
    """Return the reason why no layout applies: a value is empty, or the keys are unknown."""
    declared = parser.declared_roles.keys()
    if is_preference:
        return RecordError(
            f'a preference needs "chosen" and "rejected", but the keys are {parser.keys}; '
            "assign them with --columns chosen=KEY rejected=KEY"
        )
    if "chosen" in parser.roles:
        role = "answer" if "prompt" in declared else "messages"
        return RecordError(
            "this is a preference record; train on it with finetune_dpo.py, "
            f"or on one side with --columns {role}={parser.roles['chosen'][0]}"
        )
    if "messages" in declared or ("answer" in declared and declared & {"prompt", "text"}):
        return SkippedRecord("no user message")
    if "text" in declared:
        return SkippedRecord("empty text")
    if "prompt" in declared and parser.columns.select_keys("answer", [*parser.columns.seen_keys]):
        return SkippedRecord("empty answer")  # earlier records have the key that this one omits
    return RecordError(
        f"the keys {parser.keys} match no layout; assign them with --columns prompt=KEY "
        "answer=KEY, or use instruction and output, messages, or text"
    )


def parse_plain_text(parser: RecordParser) -> str:
    if str(parser.unused.get("role")) in ROLES and "role" not in parser.columns.assigned_keys:
        raise RecordError(  # OpenAssistant's table of messages
            'the record is a single message; group each conversation under "messages", '
            "or add --columns ignore=role"
        )
    values = parser.pop_values("text")
    text = "\n".join(map(convert_to_text, values))
    if text.endswith(">") and str(values[-1]).endswith("\n"):
        text += "\n"  # a formatted conversation keeps the newline after its last special token
    check_unused_keys(parser.unused, parser.columns, [text])
    if not text.strip():
        raise SkippedRecord("empty text")
    return text


def parse_conversations(parser: RecordParser, layout: Layout) -> list[list[Message]]:
    """Return one conversation for each answer of `layout`."""
    prompt, answer_roles = parser.pop_prompt(layout.prompt_role), layout.answer_roles
    if layout.prompt_role == "messages" and prompt and prompt[-1]["role"] == "assistant":
        if answer_roles == PAIR_ROLES:
            prompt.pop()  # the pair replaces the conversation's own last answer
        else:
            answer_roles = ()  # an answer key can only repeat that answer
            if reasoning := parser.pop_reasoning():
                prompt[-1].setdefault("reasoning_content", reasoning)
    conversations = [join_messages(prompt, parser.pop_answer(role)) for role in answer_roles]
    system_prompt = parser.pop_text("system")
    return [add_system_prompt(messages, system_prompt) for messages in conversations or [prompt]]


def parse_record(parser: RecordParser, location: str, is_preference: bool) -> ParsedRecord:
    layout = select_layout(parser, PREFERENCE_LAYOUTS if is_preference else SFT_LAYOUTS)
    if not layout:
        raise explain_missing_layout(parser, is_preference)
    if layout == PLAIN_TEXT:
        return ParsedRecord(location, [], text=parse_plain_text(parser))

    conversations = parse_conversations(parser, layout)
    has_prompt = layout.prompt_role or get_first_question(conversations[0])
    if not (has_prompt or "prompt" in parser.declared_roles):
        raise RecordError(f"the keys {parser.keys} include no prompt; add --columns prompt=KEY")
    tools = parser.pop_tools(conversations[0])
    if parser.pop_negative_label():
        raise SkippedRecord("answer marked wrong")
    trimmed = [trim_conversation(messages) for messages in conversations]
    if is_preference and trimmed[0] == trimmed[1]:
        raise SkippedRecord("the two answers are the same")
    if parser.unused:  # one file can serve both SFT and DPO, which ignore each other's answers
        parser.mark_unused(*(["answer"] if is_preference else PAIR_ROLES))
        parser.check_unused([message for side in reversed(conversations) for message in side])
    return ParsedRecord(location, trimmed, tools)


def parse_prompt(parser: RecordParser) -> tuple[str | list[Message], tuple[Tool, ...]]:
    """Return a text to continue or messages to answer, and the tools. Answers are ignored."""
    layout = select_layout(parser, [Layout("messages"), Layout("prompt"), PLAIN_TEXT])
    answers = [{"role": "assistant", "content": str(v)} for v in parser.pop_values("answer")]
    parser.mark_unused("reasoning", *PAIR_ROLES)
    if layout == PLAIN_TEXT and not answers:
        text = "\n".join(map(str, parser.pop_values("text")))
        check_unused_keys(parser.unused, parser.columns, [text])
        return text, ()
    [messages] = parse_conversations(parser, layout) if layout else [[]]
    if not get_first_question(messages):
        raise RecordError(
            f"the keys {parser.keys} hold no prompt; use text, instruction or messages, "
            "or --columns prompt=KEY"
        )
    tools = parser.pop_tools(messages)
    parser.check_unused(messages + answers)
    return (messages[:-1] if messages[-1]["role"] == "assistant" else messages), tools


def load_records(
    names: Sequence[str], encoding: str, columns: ColumnMapping, is_preference: bool = False
) -> list[ParsedRecord]:
    records: list[ParsedRecord] = []
    skipped: dict[str, list[str]] = defaultdict(list)  # reason -> source locations

    def parse_or_skip(record: Record, location: str) -> ParsedRecord | None:
        try:
            return parse_record(RecordParser(record, columns), location, is_preference)
        except SkippedRecord as reason:
            skipped[str(reason)].append(location)
            return None

    for path in find_record_files(names, log_skipped=True):
        if not (results := list(read_records(path, encoding, columns, parse_or_skip))):
            raise UserError(f"{path} has no records; add some")
        records += filter(None, results)
    if names:
        columns.check_assigned_keys_exist()
    total = len(records) + sum(map(len, skipped.values()))
    for reason, locations in skipped.items():
        summary = f"{len(locations):,} of {total:,} records: {reason} (first: {locations[0]})"
        if not records:
            raise UserError(f"nothing is left to train on after skipping {summary}; correct it")
        logger.warning(f"Skipped {summary}")
    columns.report_unused()
    return records


def hash_record(record: ParsedRecord) -> int:
    """Hash the content alone, so that the split depends on no template, tokenizer or file order."""
    return hash_text(repr((record.conversations, record.tools, record.text)))


def compute_split_hashes(records: Sequence[ParsedRecord], columns: ColumnMapping) -> list[int]:
    """Return `hash_record` of each record, but pairs with one prompt share their smallest hash."""
    hashes = [hash_record(record) for record in records]
    if not any(len(record.conversations) == 2 for record in records):
        return hashes
    prompts = [repr((r.conversations[0][: r.find_answer_start()], r.tools)) for r in records]
    smallest = dict(sorted(zip(prompts, hashes, strict=True), reverse=True))  # the last one remains
    columns.is_read_differently |= len(smallest) < len(set(hashes))
    return [smallest[prompt] for prompt in prompts]


def split_train_validation(
    items: Sequence[Item], hashes: Sequence[int], fraction: float
) -> tuple[list[Item], list[Item]]:
    """Hold out the items with the lowest hashes. Duplicates stay in one split."""
    counts = Counter(hashes)
    target = min(fraction * len(items), MAX_VALIDATION_EXAMPLES)
    held_out: set[int] = set()
    held_out_count = 0
    # Large groups of duplicates may leave the first pass far below the target.
    for limit in target, 2 * target:
        if held_out_count < target / 2 and target >= 1:
            for item_hash in sorted(counts.keys() - held_out):
                if held_out_count + counts[item_hash] <= min(limit, len(items) - 1):
                    held_out.add(item_hash)
                    held_out_count += counts[item_hash]
    pairs = list(zip(items, hashes, strict=True))
    training = [item for item, item_hash in pairs if item_hash not in held_out]
    return training, [item for item, item_hash in pairs if item_hash in held_out]
