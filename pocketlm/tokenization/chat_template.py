"""Conversations to token ids, through the model's Jinja template or a plain one for base models."""

import json
import re
import uuid
from collections.abc import Sequence
from datetime import date
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NoReturn

from pocketlm.errors import UserError
from pocketlm.generation_config import GenerationConfig
from pocketlm.progress import logger
from pocketlm.tokenization.messages import (
    THINK_START,
    Message,
    Tool,
    inline_reasoning,
    inline_tools,
    make_tool_call,
    make_user_message,
)
from pocketlm.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

# The prompt ends at "Output:", because the answer's first token includes the space.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'user' %}{{ 'Instruction: ' + message.content + '\\n' }}"
    "{% elif message.role == 'assistant' %}{{ 'Output: ' + message.content + eos_token }}"
    "{% else %}{{ message.content + '\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}Output:{% endif %}"
)
EMPTY_THINK_BLOCK = re.compile(r"<think>\s*</think>\s*\Z")
Prompt = str | Sequence[Message]
PROBE_QUESTION = make_user_message("probe_question")
PROBE_ANSWER = {"role": "assistant", "content": "probe_answer"}


def raise_template_error(message: str) -> NoReturn:
    raise UserError(f"the model's chat template rejects this conversation: {message}")


@lru_cache
def compile_template(source: str) -> "Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # a template is untrusted code

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals["raise_exception"] = raise_template_error
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    # The {% generation %} tag of transformers renders nothing, so it becomes a comment.
    source = re.sub(r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}", r"{#\1 \2#}", source)
    return environment.from_string(source)


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, today: date | None = None) -> None:
        """Select the template for every script, and store it in `tokenizer.config` for saving."""
        self.tokenizer = tokenizer
        bos_token = tokenizer.get_named_token("bos_token")
        self.variables = {
            "bos_token": bos_token or tokenizer.decode(tokenizer.bos_token_ids),
            "eos_token": tokenizer.eos_token,
            "tools": None,
            "add_generation_prompt": False,
            "strftime_now": (today or date.today()).strftime,  # Llama 3.2 prints the date
        }
        # Inserted into special tokens inside messages. It is random, so no input contains it.
        self.escape = uuid.uuid4().hex
        # A system prompt, and each earlier turn, recurs in many renderings.
        self.encode_cached = lru_cache(maxsize=1024)(self.encode_segment)
        source = tokenizer.config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        self.source: str = source or ""
        if not (self.source and self.check_answer_ending()):
            self.source = ("{{ bos_token }}" if tokenizer.bos_token_ids else "") + PLAIN_TEMPLATE
        tokenizer.config["chat_template"] = self.source
        self.has_opened_think_block = False  # format 2 then trained on a second block

    def check_answer_ending(self) -> bool:
        """Whether an answer ends in a stop token. A base model may ship a template that it was
        never trained on, and then its EOS token is not the template's."""
        ending = self.render_raw([PROBE_QUESTION, PROBE_ANSWER]).rpartition("probe_answer")[2]
        has_stop_token = bool(self.tokenizer.stop_token_ids & set(self.encode(ending)))
        if not has_stop_token:
            logger.warning(
                f"Using the plain template, as the model's ends an answer with {ending.strip()!r} "
                "and no EOS token. To keep the model's, set eos_token in tokenizer_config.json "
                "to the token that ends an answer"
            )
        return has_stop_token

    def renders_text(self, markers: list[str], messages: list[Message], **variables: Any) -> bool:
        try:
            text = self.render_raw(messages, **variables)
        except UserError:
            return False
        return all(marker in text for marker in markers)

    @cached_property
    def supports_tools(self) -> bool:
        call = PROBE_ANSWER | {"tool_calls": [make_tool_call("f", {"probe_argument": 1})]}
        messages = [PROBE_QUESTION, call, {"role": "tool", "content": "probe_result"}]
        tools = [{"type": "function", "function": {"name": "f", "description": "probe_tool"}}]
        markers = ["probe_tool", "probe_argument", "probe_result"]
        return self.renders_text(markers, messages, tools=tools)

    @cached_property
    def supports_reasoning(self) -> bool:
        messages = [PROBE_QUESTION, PROBE_ANSWER | {"reasoning_content": "probe_reasoning"}]
        return self.renders_text(["probe_reasoning"], messages, enable_thinking=True)

    def render_raw(self, messages: Sequence[Message], **variables: Any) -> str:
        try:
            return compile_template(self.source).render(
                self.variables, messages=messages, **variables
            )
        except (UserError, MemoryError):
            raise
        except Exception as error:  # a template can raise any exception
            message = f"the model's chat template fails ({error}); correct or remove it"
            raise UserError(message) from None

    def escape_special_tokens(self, value: Any) -> Any:
        if isinstance(value, str):
            pattern = self.tokenizer.special_pattern
            return pattern.sub(lambda match: match[0][0] + self.escape + match[0][1:], value)
        escape = self.escape_special_tokens
        if isinstance(value, dict):
            return {escape(key): escape(item) for key, item in value.items()}
        return [escape(item) for item in value] if isinstance(value, list) else value

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        add_generation_prompt: bool = False,
        thinking: bool = False,
    ) -> str:
        """Return the text for `encode`. What the template lacks is written with Qwen's tags."""
        if "developer" not in self.source:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if not self.supports_tools:
            messages, tools = inline_tools(messages, tools), []
        if not self.supports_reasoning:
            messages = [inline_reasoning(message) for message in messages]
        text = self.render_raw(
            self.escape_special_tokens(list(messages)),
            tools=self.escape_special_tokens(list(tools)) or None,
            add_generation_prompt=add_generation_prompt,
            enable_thinking=thinking,
        )
        if add_generation_prompt and thinking and (block := EMPTY_THINK_BLOCK.search(text)):
            self.has_opened_think_block = True  # the template has its own name for enable_thinking
            return text[: block.start()] + THINK_START
        # DeepSeek-R1's prompt always opens a think block.
        return text.removesuffix(THINK_START) if add_generation_prompt and not thinking else text

    def encode(self, text: str) -> list[int]:
        """Encode the template's special tokens as such, and those inside messages as text."""
        if not self.tokenizer.split_pattern and self.escape not in text:
            # SentencePiece treats the start of a text specially, so the text stays whole.
            return self.tokenizer.encode(text, allow_special=True)
        segments = self.tokenizer.special_pattern.split(text)
        return list(chain.from_iterable(map(self.encode_cached, segments)))

    def encode_segment(self, segment: str) -> list[int]:
        """Encode one special token, or the text between two."""
        is_special = segment in self.tokenizer.special_tokens
        return self.tokenizer.encode(segment.replace(self.escape, ""), allow_special=is_special)

    def encode_prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), thinking: bool = False
    ) -> list[int]:
        """Return the ids that precede the assistant's answer, in training and in sampling."""
        return self.encode(self.render(messages, tools, True, thinking))

    def encode_turn(
        self, messages: Sequence[Message], tools: Sequence[Tool] = ()
    ) -> tuple[list[int], list[int]]:
        """Return the ids of the prompt, and of the last message up to its stop token."""
        *history, answer = messages
        reasoning = answer.get("reasoning_content", "")
        prompt_text = self.render(history, tools, True, thinking=bool(reasoning))
        full_text = self.render(messages, tools, thinking=bool(reasoning))
        if not full_text.startswith(prompt_text):
            # The template records an answer in another form than it prompts for: DeepSeek-R1's
            # removes the reasoning. Sampling sees the prompt, so the answer must continue that.
            [*_, plain_answer] = inline_tools([answer], ())
            content = self.escape_special_tokens(inline_reasoning(plain_answer)["content"])
            opening_tag = THINK_START if prompt_text.endswith(THINK_START) else ""
            full_text = prompt_text + content.removeprefix(opening_tag)
        prompt_ids, full_ids = self.encode(prompt_text), self.encode(full_text)
        answer_ids = full_ids[len(prompt_ids) :]
        if full_ids[: len(prompt_ids)] != prompt_ids:  # a token spans the boundary
            answer_ids = self.encode(full_text.removeprefix(prompt_text))
        answer_ids.append(self.tokenizer.eos_token_id)
        stop_ids = self.tokenizer.stop_token_ids.intersection(answer_ids)
        return prompt_ids, answer_ids[: min(map(answer_ids.index, stop_ids)) + 1]


class PromptEncoder:
    """Encode a text as it is, or a conversation through the template, to fit `context`."""

    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self.tokenizer, self.context = tokenizer, context

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def encode(
        self, prompt: Prompt, config: GenerationConfig, tools: Sequence[Tool] = ()
    ) -> list[int]:
        if isinstance(prompt, str):
            text = prompt or "\n"  # an empty prompt starts the model on a new line
            ids = self.tokenizer.bos_token_ids + self.tokenizer.encode(text, allow_special=True)
        else:
            ids = self.encode_conversation(prompt, config, tools)
        if len(ids) > self.context:
            logger.warning(
                f"The prompt has {len(ids):,} tokens, but the model's context is {self.context:,}, "
                "so only its end is read"
            )
        return ids or [self.tokenizer.start_token_id]

    def encode_conversation(
        self, messages: Sequence[Message], config: GenerationConfig, tools: Sequence[Tool]
    ) -> list[int]:
        """Drop the oldest exchanges, but not the system prompt, to leave context for the answer."""
        max_length = self.context - min(config.max_new_tokens, self.context // 2)
        starts = [index for index, m in enumerate(messages) if m["role"] == "user"] or [0]
        for start in starts:
            kept = [*messages[: starts[0]], *messages[start:]]
            ids = self.template.encode_prompt(kept, tools, config.thinking)
            if len(ids) <= max_length:
                break
        if dropped_count := len(messages) - len(kept):
            logger.warning(f"The {dropped_count} oldest messages no longer fit in the context")
        return ids
