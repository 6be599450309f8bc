"""Read prompts: one from a flag, a file or a pipe, or many from --prompts-file."""

import os
import select
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pocketlm.data.columns import Columns, RecordError
from pocketlm.data.conversations import add_system_prompt
from pocketlm.data.readers import RECORD_SUFFIXES, check_text, get_suffix, open_text
from pocketlm.data.records import parse_prompt
from pocketlm.errors import UserError
from pocketlm.generation_config import SampleSettings
from pocketlm.storage import expand_path
from pocketlm.tokenization.chat_template import Prompt
from pocketlm.tokenization.messages import Tool, dump_json, parse_response


@dataclass
class PromptRecord:
    prompt: Prompt
    tools: Sequence[Tool] = ()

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
    path, encoding = expand_path(settings.prompts_file), settings.encoding
    columns, prompts = Columns(settings.columns), []
    if get_suffix(path) not in RECORD_SUFFIXES:
        with open_text(path, encoding) as file:
            lines = check_text(file.read()).split("\n")
        prompts = [PromptRecord(line) for line in lines if line.strip()]
    else:
        for location, record in columns.read_records(path, encoding, wrap_text=True):
            try:
                prompts.append(PromptRecord(*parse_prompt(record, columns)))
            except RecordError as error:
                raise UserError(f"{location}: {error}") from None
        columns.check_assigned_keys_exist()
        columns.report_unused()
    if not prompts:
        raise UserError(f"{path} has no prompts; add some")
    if settings.system and all(isinstance(item.prompt, str) for item in prompts):
        raise UserError(f"{path} holds plain texts, which have no system prompt; omit --system")
    for item in prompts:
        if not isinstance(item.prompt, str) and item.prompt[0]["role"] != "system":
            item.prompt = add_system_prompt(list(item.prompt), settings.system)
    return [item for item in prompts for _ in range(settings.num_samples)]


def read_prompt(settings: SampleSettings) -> str:
    """Return the text of --prompt, --prompt-file, --instruction or standard input."""
    text = settings.instruction or settings.prompt
    has_source = text or settings.prompt_file or settings.prompts_file or settings.chat
    # Without `-`, standard input is read only if data is ready, so that an idle pipe cannot block.
    may_be_piped = not has_source and os.name == "posix" and sys.stdin and not sys.stdin.isatty()
    has_piped_data = may_be_piped and select.select([sys.stdin], [], [], 0)[0]
    if has_piped_data or "-" in (text, settings.prompt_file):
        return sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")
    if settings.prompt_file:
        with open_text(expand_path(settings.prompt_file), settings.encoding) as file:
            return check_text(file.read()).removesuffix("\n")  # which editors append
    return text
