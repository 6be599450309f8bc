"""The settings of text generation."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from pocketlm.cli import CheckpointSettings, ColumnSettings, option
from pocketlm.errors import UserError


@dataclass(frozen=True)
class GenerationConfig:
    title: ClassVar[str] = "sampling"

    max_new_tokens: int = option(256, "maximum tokens to generate", minimum=1)
    temperature: float = option(0.8, "divides the logits; 0 selects greedy decoding")
    top_k: int = option(50, "sample from this many most probable tokens; 0 disables it")
    top_p: float = option(1.0, "nucleus sampling: the probability mass to sample from", maximum=1)
    repetition_penalty: float = option(
        1.0, "a value above 1 penalizes tokens that are in the context", minimum=0.01
    )
    stop: Sequence[str] = option((), r"strings that end the text; \n is a newline", metavar="TEXT")
    thinking: bool = option(False, "enable a reasoning model's <think> block")
    speculate: bool = option(True, "on a CPU, check several guessed tokens in each forward pass")

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "GenerationConfig":
        names = values.keys() & {field.name for field in fields(GenerationConfig)}
        return GenerationConfig(**{name: values[name] for name in names})


@dataclass(frozen=True)
class GenerateSettings(GenerationConfig):
    seed: int = option(None, "random seed (default: a new one each time)", maximum=2**32 - 1)
    batch_size: int = option(64, "prompts that are decoded at once", minimum=1)
    num_samples: int = option(1, "samples per prompt", minimum=1, maximum=10**6)


@dataclass(frozen=True)
class LoadSettings(CheckpointSettings):
    script: ClassVar[str] = "sample"
    out_of_memory_hint: ClassVar[str] = (
        "lower --num-samples, --batch-size or --max-new-tokens, or add --quantize int8"
    )

    quantize: Literal["int8"] | None = option(None, "quantize the weights to 8 bits")
    compile: bool = option(False, "use torch.compile: a slower start, then faster decoding")


@dataclass(frozen=True)
class SampleSettings(GenerateSettings, ColumnSettings, LoadSettings):
    """Continue a text, answer an instruction, or chat. The sampling settings in a model's
    generation_config.json replace the defaults below."""

    title: ClassVar[str] = "prompts"
    example: ClassVar[str] = '--ckpt runs/tiny --prompt "Once upon a time"'
    common_flags: ClassVar[tuple[str, ...]] = ("ckpt", "prompt", "instruction", "chat")

    prompt: str = option("", "text to continue; - reads standard input", metavar="TEXT")
    prompt_file: str = option("", "a file of text to continue", metavar="FILE")
    prompts_file: str = option("", "a file of many prompts; prints JSON Lines", metavar="FILE")
    instruction: str = option("", "user message for the chat template", metavar="TEXT")
    input: str = option("", "input text that follows --instruction", metavar="TEXT")
    chat: bool = option(False, "interactive chat; /clear restarts it and /exit ends it")
    system: str = option("", "system prompt for instructions and chat", metavar="TEXT")

    def __post_init__(self) -> None:
        sources = self.prompt, self.prompt_file, self.prompts_file, self.instruction, self.chat
        if sum(map(bool, sources)) > 1:
            raise UserError(
                "give only one of --prompt, --prompt-file, --prompts-file, --instruction and --chat"
            )
        if self.chat and self.num_samples > 1:
            raise UserError("--chat gives one answer per turn; omit --num-samples")
        if self.columns and not self.prompts_file:
            raise UserError("--columns needs --prompts-file; add it")
        if self.input and not self.instruction:
            raise UserError("--input needs --instruction; add it")
        if self.system and not (self.instruction or self.chat or self.prompts_file):
            raise UserError("--system needs --instruction, --chat or --prompts-file; add one")
