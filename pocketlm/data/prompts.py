"""Read prompts: one from a flag, a file or a pipe, or many from --prompts-file."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pocketlm.data.columns import ColumnMapping, Record
from pocketlm.data.conversations import add_system_prompt
from pocketlm.data.files import resolve_path
from pocketlm.data.readers import RECORD_SUFFIXES, check_text, get_suffix, open_text, read_records
from pocketlm.data.records import RecordParser, parse_prompt
from pocketlm.errors import UserError
from pocketlm.generation_config import SampleSettings
from pocketlm.tokenization.chat_template import Prompt
from pocketlm.tokenization.messages import Tool, dump_json, parse_response


@dataclass
class PromptRecord:
    prompt: Prompt
    tools: Sequence[Tool] = ()
    text: str = ""  # a lone "prompt" key, which a model without a chat template continues

    def adapt_to_model(self, has_template: bool) -> "PromptRecord":
        return PromptRecord(self.text) if self.text and not has_template else self

    def format_result(self, text: str, is_stopped: bool, thinking: bool) -> str:
        """Return one line of the JSON Lines output."""
        result: dict[str, Any] = {"prompt": self.prompt, "completion": text}
        if not isinstance(self.prompt, str):
            message = parse_response(text, thinking, has_tools=bool(self.tools))
            result["completion"] = message.pop("content")
            result |= {key: value for key, value in message.items() if key != "role"}
        return dump_json(result | {"finish_reason": "stop" if is_stopped else "length"})


def load_prompts(settings: SampleSettings) -> list[PromptRecord]:
    """A text file has one prompt per line. In a record, any reference answer is ignored."""
    if not settings.prompts_file:
        return []
    path, columns = resolve_path(settings.prompts_file), ColumnMapping(settings.columns)

    def parse(record: Record, location: str) -> PromptRecord:
        prompt, tools = parse_prompt(RecordParser(record, columns))
        if isinstance(prompt, str):
            return PromptRecord(prompt)
        if prompt[0]["role"] != "system":
            prompt = add_system_prompt(prompt, settings.system)
        text = record.get("prompt")
        is_lone = isinstance(text, str) and [m["content"].strip() for m in prompt] == [text.strip()]
        return PromptRecord(prompt, tools, record["prompt"] if is_lone and not tools else "")

    if get_suffix(path) in RECORD_SUFFIXES:
        prompts = list(read_records(path, settings.encoding, columns, parse, wrap_text=True))
    else:
        with open_text(path, settings.encoding) as file:
            prompts = [PromptRecord(check_text(line).rstrip("\n")) for line in file if line.strip()]
    columns.check_assigned_keys_exist()
    columns.report_unused()
    if not prompts:
        raise UserError(f"{path} has no prompts; add some")
    if settings.system and all(isinstance(item.prompt, str) for item in prompts):
        raise UserError(f"{path} holds plain texts, which have no system prompt; omit --system")
    return [item for item in prompts for _ in range(settings.num_samples)]


def read_prompt(settings: SampleSettings) -> str:
    """Return the text of --prompt, --prompt-file or --instruction. `-` is standard input."""
    text = settings.instruction or settings.prompt
    if "-" in (text, settings.prompt_file):
        return sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")
    if settings.prompt_file:
        with open_text(resolve_path(settings.prompt_file), settings.encoding) as file:
            return check_text(file.read()).removesuffix("\n")  # which editors append
    return text
