"""The Python API. Its keywords are the scripts' flags, and it runs the scripts' own functions."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

import torch
from torch import Tensor

from pocketlm import evaluate, export, finetune_dpo, finetune_lora, finetune_sft, sample, train
from pocketlm.checkpoint.metadata import open_checkpoint
from pocketlm.checkpoint.model import load_for_inference
from pocketlm.cli import LATEST, Arguments, check_keywords, get_flag_fields, parse_keywords
from pocketlm.data.columns import ColumnMapping, RecordError
from pocketlm.data.conversations import parse_messages
from pocketlm.data.corpus import Corpus
from pocketlm.data.files import find_text_files
from pocketlm.engine import InferenceEngine
from pocketlm.errors import UserError, translate_errors
from pocketlm.generation_config import GenerateSettings, GenerationConfig, LoadSettings
from pocketlm.modeling import Model
from pocketlm.sample import Completion
from pocketlm.tokenization.bpe import END_OF_TEXT
from pocketlm.tokenization.chat_template import Prompt, PromptEncoder
from pocketlm.tokenization.messages import Message, Tool, dump_json, parse_response
from pocketlm.training.config import TrainSettings
from pocketlm.training.finetuning import describe_examples
from pocketlm.training.losses import score_tokens
from pocketlm.training.run import TrainingResult

if TYPE_CHECKING:
    from pocketlm import keywords as types  # a stub, from which editors complete the keywords

__all__ = ["Completion", "TrainingResult", "UserError"]
MEMORY_KEYWORDS = dict(texts="data", records="data", val_texts="val_data", val_records="val_data")
FINETUNING_METHODS = {
    "lora": (finetune_lora.LoraSettings, finetune_lora.finetune_lora),
    "sft": (finetune_sft.SftSettings, finetune_sft.finetune_sft),
    "dpo": (finetune_dpo.DpoSettings, finetune_dpo.finetune_dpo),
}
training_lock = threading.RLock()  # a run seeds torch's global generator, so runs cannot overlap


@contextmanager
def parse_call(settings_class: Any, given: Any) -> Iterator[Arguments]:
    """Validate the keywords, and run the block with the errors and the grad mode of a script."""
    names = get_flag_fields(settings_class).keys()
    memory_names = [key for key, flag in MEMORY_KEYWORDS.items() if flag in names]
    check_keywords(given, [*names, *memory_names])
    keywords = {name: value for name, value in given.items() if value is not None}
    if isinstance(keywords.get("resume"), bool):
        keywords["resume"] = LATEST if keywords["resume"] else None
    with translate_errors(settings_class.out_of_memory_hint), torch.inference_mode(False):
        with tempfile.TemporaryDirectory() as directory:
            # Data from memory passes through a file, so that it is read by the same rules.
            for name in sorted(keywords.keys() & MEMORY_KEYWORDS.keys()):
                if (flag := MEMORY_KEYWORDS[name]) in keywords:
                    raise UserError(f"{name} replaces {flag}; give only one source")
                keywords[flag] = Path(directory, f"{name}.jsonl")
                write_items(keywords[flag], name, keywords.pop(name))
            yield parse_keywords(settings_class, keywords)


def write_items(path: Path, name: str, items: Any) -> None:
    item_type = str if name.endswith("texts") else dict | list
    with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        try:
            for item in [None] if isinstance(items, str | dict) else items:
                if not isinstance(item, item_type):
                    raise TypeError(f"it holds {item or items!r:.40}")
                print(dump_json({"text": item} if item_type is str else item), file=file)
        except TypeError as error:
            expected = "strings" if item_type is str else "dicts of JSON values"
            raise UserError(f"{name} must be a list of {expected} ({error})") from None


def train_model(**keywords: Unpack[types.Train]) -> TrainingResult:
    """Run train.py."""
    with parse_call(TrainSettings, keywords) as arguments, training_lock:
        return train.pretrain(arguments)


@overload
def finetune_model(
    method: str = ..., *, dry_run: Literal[True], **keywords: Unpack[types.Finetune]
) -> list[dict[str, Any]]: ...
@overload
def finetune_model(
    method: str = ..., *, dry_run: Literal[False] = ..., **keywords: Unpack[types.Finetune]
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


def evaluate_model(
    *, ckpt: str | Path | LanguageModel = LATEST, **keywords: Unpack[types.Evaluate]
) -> dict[str, Any]:
    """Run evaluate.py, and return what --json prints. `ckpt` may be a loaded model."""
    loaded, given = None, {"ckpt": ckpt, **keywords}
    if isinstance(ckpt, LanguageModel):
        if fixed := sorted(keywords.keys() & {"device", "dtype", "quantize"}):
            raise UserError(f"a loaded model has its own {fixed[0]}; pass that to load_model")
        loaded, given = (ckpt._model, ckpt.tokenizer, ckpt._device_config), {**keywords}
    with parse_call(evaluate.EvaluateSettings, given) as arguments:
        return evaluate.evaluate(evaluate.EvaluateSettings(**arguments), loaded)


def export_model(**keywords: Unpack[types.Export]) -> Path:
    """Run export.py, and return the path that it wrote."""
    with parse_call(export.ExportSettings, keywords) as arguments:
        return export.export(export.ExportSettings(**arguments))


def read_documents(
    data: str | Path | Sequence[str | Path], **keywords: Unpack[types.Read]
) -> Iterator[tuple[Path, str]]:
    """Yield (file, text) for each document that `train_model` would read from `data`."""
    check_keywords(keywords, ["encoding", "clean", "columns"])
    settings = TrainSettings(**parse_keywords(TrainSettings, {"data": data, **keywords}))
    columns = ColumnMapping(settings.columns)
    with translate_errors(settings.out_of_memory_hint):
        for path in find_text_files(settings.data, settings.encoding, columns):
            segments = Corpus([path], settings.encoding, settings.clean, columns).read_segments()
            yield from ((path, text) for text in "".join(segments).split(END_OF_TEXT)[1:])
        columns.check_assigned_keys_exist()


def load_model(ckpt: str | Path = LATEST, **keywords: Unpack[types.Load]) -> LanguageModel:
    """Load a run, an adapter, a model directory or a Hub model."""
    check_keywords(keywords, ["device", "dtype", "quantize", "compile"])
    ckpt = ckpt.absolute() if isinstance(ckpt, Path) else ckpt
    with parse_call(LoadSettings, {"ckpt": ckpt, **keywords}) as arguments:
        return LanguageModel(LoadSettings(**arguments))


class LanguageModel:
    """A loaded model. Its methods take sample.py's sampling flags as keywords."""

    def __init__(self, settings: LoadSettings) -> None:
        self._settings, self._checkpoint = settings, open_checkpoint(settings.ckpt)
        self._load(settings.dtype, for_decoding=True)
        self.config, self.tokenizer = self._model.config, self._checkpoint.tokenizer
        self._encoder = PromptEncoder(self.tokenizer, self.config.context)
        self._is_exposed = False  # whether the caller has the module, and may change it
        self._lock = threading.Lock()

    def _load(self, dtype: str, for_decoding: bool) -> None:
        settings, checkpoint = self._settings, self._checkpoint
        self._idle_engines: list[InferenceEngine] = []
        self._model, self._device_config = load_for_inference(
            checkpoint, settings.device, dtype, settings.quantize, for_decoding, settings.compile
        )

    @property
    def module(self) -> Model:
        """The GPT or Llama, plain and differentiable. Generation uses its weights from now on."""
        settings = self._settings
        with self._lock, translate_errors(settings.out_of_memory_hint), torch.inference_mode(False):
            # Packed weights have no gradient, and 16 bits would round small updates away.
            if not (self._is_exposed or settings.quantize):
                self._load("float32" if settings.dtype == "auto" else settings.dtype, False)
            self._is_exposed = True
        return self._model

    def _parse_keywords(
        self, keywords: Any, *extra: str
    ) -> tuple[GenerationConfig, GenerateSettings]:
        check_keywords(keywords, [*get_flag_fields(GenerationConfig), "seed", "batch_size", *extra])
        arguments = parse_keywords(GenerateSettings, keywords)
        config = GenerationConfig.from_dict(self._checkpoint.get_sampling_defaults() | arguments)
        return config, GenerateSettings(**arguments)

    def _encode(
        self, prompt: Prompt, config: GenerationConfig, tools: Sequence[Tool] | None = None
    ) -> list[int]:
        return self._encoder.encode(normalize_prompt(prompt), config, normalize_tools(tools))

    @contextmanager
    def _acquire_engine(self, seed: int | None, is_chat: bool) -> Iterator[InferenceEngine]:
        """Each call in progress has its own engine. Only a chat reuses cached keys and values,
        and only while the weights cannot have changed."""
        with self._lock:
            idle = self._idle_engines.pop() if self._idle_engines and not self._is_exposed else None
        engine = idle or sample.create_engine(self._model, self.tokenizer, self._settings.compile)
        engine.set_seed(seed)
        if not is_chat:
            engine.cache.lengths = [0] * len(engine.cache.lengths)
        with translate_errors(LoadSettings.out_of_memory_hint):
            yield engine
        if not self._is_exposed:
            self._idle_engines.append(engine)

    def _complete(self, prompt: Any, keywords: Any, *other_names: str) -> list[Completion]:
        config, settings = self._parse_keywords(keywords, *other_names)
        prompts = [prompt] if is_single_prompt(prompt) else prompt
        prompts = [item for item in prompts for _ in range(settings.num_samples)]
        encoded = [self._encode(item, config) for item in prompts]
        with self._acquire_engine(settings.seed, is_chat=False) as engine:
            completions = sample.complete_prompts(engine, encoded, config, settings.batch_size)
        for item, completion in zip(prompts, completions, strict=True):
            if not isinstance(item, str):  # an answer's first token may include a space
                completion.text = completion.text.removeprefix(" ")
        return completions

    def complete(
        self, prompt: Prompt | Sequence[Prompt], **keywords: Unpack[types.Complete]
    ) -> list[Completion]:
        """Return `num_samples` completions of each prompt, with ids and log-probabilities."""
        completions = self._complete(prompt, keywords, "num_samples")
        pairs = [(c.prompt_token_ids, c.token_ids) for c in completions]
        for completion, scores in zip(completions, self._score(pairs), strict=True):
            completion.log_probabilities = scores
        return completions

    @overload
    def generate(self, prompt: Prompt, **keywords: Unpack[types.Generate]) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompt: Sequence[Prompt], **keywords: Unpack[types.Generate]
    ) -> list[str]: ...
    def generate(self, prompt: Any, **keywords: Any) -> str | list[str]:
        """Return the continuation of a text or a conversation, or of each one in a list."""
        texts = [completion.text for completion in self._complete(prompt, keywords)]
        return texts[0] if is_single_prompt(prompt) else texts

    def stream(self, prompt: Prompt, **keywords: Unpack[types.Generate]) -> Iterator[str]:
        """Yield the continuation of a text, or the answer to a list of messages, in pieces."""
        config, settings = self._parse_keywords(keywords)
        ids = self._encode(prompt, config)  # before the first piece, so that the call validates
        return self._stream(ids, config, settings.seed, is_chat=not isinstance(prompt, str))

    def _stream(
        self, ids: list[int], config: GenerationConfig, seed: int | None, is_chat: bool
    ) -> Iterator[str]:
        with self._acquire_engine(seed, is_chat) as engine:
            pieces = sample.stream_text(engine, [Completion(ids)], config, is_chat)
            yield from (text for _, text in pieces if text)

    def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None = None,
        **keywords: Unpack[types.Generate],
    ) -> Message:
        """Return the assistant's message, with any `tool_calls` and `reasoning_content`."""
        if isinstance(messages, str):
            raise UserError('messages is a string; pass [{"role": "user", "content": "..."}]')
        config, settings = self._parse_keywords(keywords)
        pieces = self._stream(self._encode(messages, config, tools), config, settings.seed, True)
        return parse_response("".join(pieces), config.thinking, has_tools=bool(tools))

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[list[float]]:
        with translate_errors(LoadSettings.out_of_memory_hint):
            return score_tokens(self._model, pairs, self._device_config)

    def score(self, prompt: Prompt, continuation: str) -> float:
        """Return the summed log-probability of the tokens of `continuation` after `prompt`."""
        if not isinstance(continuation, str):
            raise UserError(f"continuation is {continuation!r:.40}; pass a string")
        prompt_ids = self._encode(prompt, GenerationConfig(max_new_tokens=1))
        # SentencePiece would start a separate text with a space, so the two are encoded together.
        text = prompt if isinstance(prompt, str) else "\n"
        text_ids, all_ids = (self.tokenizer.encode(t, True) for t in (text, text + continuation))
        is_prefix = all_ids[: len(text_ids)] == text_ids
        ids = all_ids[len(text_ids) :] if is_prefix else self.tokenizer.encode(continuation, True)
        return sum(self._score([(prompt_ids, ids)])[0], 0.0)

    def save(self, path: str | Path) -> Path:
        """Write the current weights as a new model directory, as export.py does."""
        with translate_errors(export.ExportSettings.out_of_memory_hint):
            directory = export.prepare_output_path(str(path))
            export.export_directory(directory, self.module, self._checkpoint)
        return directory

    def count_tokens(self, prompt: Prompt, tools: Sequence[Tool] | None = None) -> int:
        """Return the length of a prompt, to compare with `config.context`."""
        prompt, tokenizer = normalize_prompt(prompt), self.tokenizer
        if isinstance(prompt, str):
            return len(tokenizer.bos_token_ids + tokenizer.encode(prompt, allow_special=True))
        return len(self._encoder.template.encode_prompt(prompt, normalize_tools(tools)))

    @torch.no_grad()
    def get_attention_weights(self, text: str) -> Tensor:
        """Return the attention probabilities (layers, H, T, T), with one row per query."""
        ids, context = self._encode(text, GenerationConfig()), self.config.context
        if len(ids) > context:
            raise UserError(f"the text has {len(ids):,} tokens; shorten it to {context:,}")
        tokens = torch.tensor([ids], device=self._model.get_input_embedding().weight.device)
        weights, thread = [], threading.current_thread()

        def record_weights(
            kernel: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
        ) -> Tensor:
            if threading.current_thread() is thread:  # with identity values, the output is softmax
                identity = torch.eye(len(ids)).to(value).expand(*value.shape[:2], -1, -1)
                weights.append(kernel(query, key, identity, *args, **options)[0].float().cpu())
            return kernel(query, key, value, *args, **options)

        with self._lock:
            layers: list[Any] = [m for m in self._model.modules() if hasattr(m, "attention_kernel")]
            for layer in layers:
                layer.attention_kernel = partial(record_weights, layer.attention_kernel)
            try:
                self._model(tokens, predict_at=slice(-1, None))
            finally:
                for layer in layers:
                    layer.attention_kernel = layer.attention_kernel.args[0]
        if not weights:
            raise UserError(
                "the edited attention does not call its `attention_kernel`; use a forward hook"
            )
        return torch.stack(weights)


def is_single_prompt(prompt: Any) -> bool:
    """A list is one conversation if it holds messages, and otherwise several prompts."""
    return not isinstance(prompt, list | tuple) or any(isinstance(item, dict) for item in prompt)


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
