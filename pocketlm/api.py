"""The Python API. Its keywords are the scripts' flags, and it runs the scripts' own functions."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import Tensor

from pocketlm import evaluate, export, finetune_dpo, finetune_lora, finetune_sft, sample, train
from pocketlm.checkpoint.metadata import open_checkpoint
from pocketlm.checkpoint.model import load_for_inference
from pocketlm.cli import LATEST, Arguments, parse_keywords
from pocketlm.data.columns import Columns, RecordError
from pocketlm.data.conversations import parse_messages
from pocketlm.data.corpus import Corpus
from pocketlm.data.files import find_text_files
from pocketlm.device import should_compile
from pocketlm.errors import UserError, translate_errors
from pocketlm.generation_config import (
    GenerateSettings,
    GenerationConfig,
    LoadSettings,
    create_generation_config,
)
from pocketlm.modeling.kernels import has_hooks
from pocketlm.tokenization.bpe import END_OF_TEXT
from pocketlm.tokenization.chat_template import Prompt, PromptEncoder
from pocketlm.tokenization.messages import Message, Tool, parse_response
from pocketlm.training.config import TrainSettings
from pocketlm.training.finetuning import describe_examples
from pocketlm.training.task import TrainingResult

__all__ = ["TrainingResult", "UserError"]
FINETUNING_METHODS = {
    "lora": (finetune_lora.LoraSettings, finetune_lora.finetune_lora),
    "sft": (finetune_sft.SftSettings, finetune_sft.finetune_sft),
    "dpo": (finetune_dpo.DpoSettings, finetune_dpo.finetune_dpo),
}
training_lock = threading.RLock()  # a run seeds torch's global generator, so runs cannot overlap


@contextmanager
def parse_call(settings_class: Any, keywords: dict[str, Any]) -> Iterator[Arguments]:
    """Validate `keywords`, and run the block with the errors and the grad mode of a script."""
    if isinstance(keywords.get("resume"), bool):
        keywords["resume"] = LATEST if keywords["resume"] else None
    with translate_errors(settings_class.memory_advice), torch.inference_mode(False):
        yield parse_keywords(settings_class, keywords)


def check_keywords(keywords: dict[str, Any], *allowed_names: str) -> None:
    if unknown := [name for name in keywords if name not in allowed_names]:
        raise UserError(f"{unknown[0]} has no effect here; give only {', '.join(allowed_names)}")


def train_model(**keywords: Any) -> TrainingResult:
    """Run train.py."""
    with parse_call(TrainSettings, keywords) as arguments, training_lock:
        return train.pretrain(arguments)


@overload
def finetune_model(
    method: str = ..., *, dry_run: Literal[True], **keywords: Any
) -> list[dict[str, Any]]: ...
@overload
def finetune_model(
    method: str = ..., *, dry_run: Literal[False] = ..., **keywords: Any
) -> TrainingResult: ...
def finetune_model(method: str = "lora", *, dry_run: bool = False, **keywords: Any) -> Any:
    """Run finetune_lora.py, finetune_sft.py or finetune_dpo.py. A dry run returns the examples."""
    if method not in FINETUNING_METHODS:
        raise UserError(f"method {method!r} is unknown; choose from lora, sft, dpo")
    settings_class, finetune = FINETUNING_METHODS[method]
    with parse_call(settings_class, keywords) as arguments:
        if dry_run:
            return list(describe_examples(settings_class, arguments | {"dry_run": True}))
        with training_lock:
            return finetune(arguments)


def evaluate_model(**keywords: Any) -> dict[str, Any]:
    """Run evaluate.py, and return what --json prints."""
    with parse_call(evaluate.EvaluateSettings, keywords) as arguments:
        return evaluate.evaluate(evaluate.EvaluateSettings(**arguments))


def export_model(**keywords: Any) -> Path:
    """Run export.py, and return the path that it wrote."""
    with parse_call(export.ExportSettings, keywords) as arguments:
        return export.export(export.ExportSettings(**arguments))


def read_documents(
    data: str | Path | Sequence[str | Path], **keywords: Any
) -> Iterator[tuple[Path, str]]:
    """Yield (file, text) for each document that `train_model` would read from `data`."""
    arguments = parse_keywords(TrainSettings, keywords | {"data": data})
    check_keywords(keywords, "encoding", "clean", "columns")
    settings = TrainSettings(**arguments)
    columns = Columns(settings.columns)
    with translate_errors(settings.memory_advice):
        for path in find_text_files(settings.data, settings.encoding, columns):
            segments = Corpus([path], settings.encoding, settings.clean, columns).read_segments()
            yield from ((path, text) for text in "".join(segments).split(END_OF_TEXT)[1:])


def load_model(ckpt: str | Path = LATEST, **keywords: Any) -> "LanguageModel":
    """Load a run, an adapter, a model directory or a Hub model for generation."""
    ckpt = ckpt.absolute() if isinstance(ckpt, Path) else ckpt
    with parse_call(LoadSettings, keywords | {"ckpt": ckpt}) as arguments:
        check_keywords(keywords, "device", "dtype", "quantize", "compile")
        return LanguageModel(LoadSettings(**arguments))


class LanguageModel:
    """A loaded model. Its methods take sample.py's sampling flags as keywords."""

    def __init__(self, settings: LoadSettings) -> None:
        checkpoint = open_checkpoint(settings.ckpt)
        self.module, device_config = load_for_inference(
            checkpoint,
            settings.device,
            settings.dtype,
            settings.quantize,
            for_decoding=True,
            for_compile=settings.compile,
        )
        self.tokenizer = checkpoint.tokenizer
        self._compile = should_compile(settings.compile, device_config.device)
        self._sampling_defaults = checkpoint.get_sampling_defaults()
        self._encoder = PromptEncoder(self.tokenizer, self.module.config.context)
        self._idle_engines: list[sample.InferenceEngine] = []
        self._lock = threading.Lock()

    def _parse_keywords(
        self, keywords: dict[str, Any]
    ) -> tuple[GenerationConfig, GenerateSettings]:
        arguments = parse_keywords(GenerateSettings, keywords)
        config = create_generation_config(self._sampling_defaults | arguments)
        return config, GenerateSettings(**arguments)

    def _encode(
        self, prompt: Prompt, config: GenerationConfig, tools: Sequence[Tool] | None = None
    ) -> list[int]:
        return self._encoder.encode(normalize_prompt(prompt), config, normalize_tools(tools))

    @contextmanager
    def _acquire_engine(self, seed: int | None, is_chat: bool) -> Iterator[sample.InferenceEngine]:
        """Each call in progress has its own engine. Only a chat reuses cached keys and values:
        other calls, and any forward hooks, see the whole prompt pass through the current model."""
        is_reusable = not has_hooks(self.module)
        with self._lock:
            idle = self._idle_engines.pop() if self._idle_engines and is_reusable else None
        engine = idle or sample.InferenceEngine(self.module, self.tokenizer, self._compile)
        engine.set_seed(seed)
        if not is_chat:
            engine.cache.lengths = [0] * len(engine.cache.lengths)
        with translate_errors(LoadSettings.memory_advice):
            yield engine
        if is_reusable:
            self._idle_engines.append(engine)

    @overload
    def generate(self, prompt: str, **keywords: Any) -> str: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **keywords: Any) -> list[str]: ...
    def generate(self, prompt: str | Sequence[Prompt], **keywords: Any) -> str | list[str]:
        """Return the continuation of a text, or of each text or conversation in a list."""
        config, settings = self._parse_keywords(keywords)
        prompts: Sequence[Any] = prompt if isinstance(prompt, list | tuple) else [prompt]
        encoded = [self._encode(item, config) for item in prompts]
        with self._acquire_engine(settings.seed, is_chat=False) as engine:
            completions = sample.complete_prompts(engine, encoded, config, settings.batch_size)
        texts = [
            completion.text if isinstance(item, str) else completion.text.removeprefix(" ")
            for item, completion in zip(prompts, completions, strict=True)
        ]
        return texts[0] if isinstance(prompt, str) else texts

    def stream(self, prompt: Prompt, **keywords: Any) -> Iterator[str]:
        """Yield the continuation of a text, or the answer to a list of messages, in pieces."""
        config, settings = self._parse_keywords(keywords)
        ids, is_chat = self._encode(prompt, config), not isinstance(prompt, str)

        def generate_pieces() -> Iterator[str]:  # nested, so that the call itself validates
            with self._acquire_engine(settings.seed, is_chat) as engine:
                pieces = sample.stream_text(engine, [ids], config, is_answer=is_chat)
                yield from (text for _, text in pieces if text)

        return generate_pieces()

    def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, **keywords: Any
    ) -> Message:
        """Return the assistant's message, with any `tool_calls` and `reasoning_content`."""
        if isinstance(messages, str):
            raise UserError('messages is a string; pass [{"role": "user", "content": "..."}]')
        config, settings = self._parse_keywords(keywords)
        ids = self._encode(messages, config, tools)
        with self._acquire_engine(settings.seed, is_chat=True) as engine:
            [completion] = sample.complete_prompts(engine, [ids], config)
        return parse_response(completion.text, config.thinking, has_tools=bool(tools))

    def count_tokens(self, prompt: Prompt, tools: Sequence[Tool] | None = None) -> int:
        """Return the length of a prompt, to compare with `module.config.context`."""
        prompt, tokenizer = normalize_prompt(prompt), self.tokenizer
        if isinstance(prompt, str):
            return len(tokenizer.bos_token_ids + tokenizer.encode(prompt, allow_special=True))
        return len(self._encoder.template.encode_prompt(prompt, normalize_tools(tools)))

    @torch.no_grad()
    def get_attention_weights(self, text: str) -> Tensor:
        """Return the attention probabilities (layers, H, T, T), with one row per query."""
        ids, context = self._encode(text, GenerationConfig()), self.module.config.context
        if len(ids) > context:
            raise UserError(f"the text has {len(ids):,} tokens; shorten it to {context:,}")
        tokens = torch.tensor([ids], device=self.module.get_input_embedding().weight.device)
        weights, thread = [], threading.current_thread()

        def record_weights(
            kernel: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
        ) -> Tensor:
            if threading.current_thread() is thread:  # with identity values, the output is softmax
                identity = torch.eye(len(ids)).to(value).expand(*value.shape[:2], -1, -1)
                weights.append(kernel(query, key, identity, *args, **options)[0].float().cpu())
            return kernel(query, key, value, *args, **options)

        with self._lock:
            layers: list[Any] = [m for m in self.module.modules() if hasattr(m, "attention_kernel")]
            for layer in layers:
                layer.attention_kernel = partial(record_weights, layer.attention_kernel)
            try:
                self.module(tokens, predict_at=slice(-1, None))
            finally:
                for layer in layers:
                    layer.attention_kernel = layer.attention_kernel.args[0]
        if not weights:
            raise UserError(
                "the edited attention does not call its `attention_kernel`; use a forward hook"
            )
        return torch.stack(weights)


def normalize_prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    try:
        if isinstance(prompt, list | tuple) and (messages := parse_messages(list(prompt), {})):
            return messages
        raise RecordError(f"expected a string or a list of messages, not {prompt!r:.40}")
    except RecordError as error:
        raise UserError(f"invalid prompt: {error}") from None


def normalize_tools(tools: Sequence[Tool] | None) -> Sequence[Tool]:
    if not all(isinstance(tool, dict) for tool in tools or ()):
        raise UserError(f"tools is {tools!r:.40}; pass a list of JSON schemas, as dicts")
    return tools or ()
