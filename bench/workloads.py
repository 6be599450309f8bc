"""The pocketlm workloads. Each calls the same code as the scripts do."""

import importlib
import json
from pathlib import Path

import torch

import pocketlm
from peer_workloads import estimate_generation_cost, get_prompt_text, make_prompt_ids
from pocketlm.checkpoint.metadata import open_checkpoint
from pocketlm.checkpoint.model import load_for_inference
from pocketlm.data.pretraining import PretrainingData
from pocketlm.device import format_dtype
from pocketlm.evaluate import EvaluateSettings, evaluate
from pocketlm.generation_config import GenerationConfig, SampleSettings
from pocketlm.modeling import build_model, count_parameters
from pocketlm.modeling.quantization import Float16Linear
from pocketlm.sample import complete_prompts, create_engine
from pocketlm.tokenization.chat_template import PromptEncoder
from pocketlm.tokenization.messages import make_user_message
from pocketlm.training.config import TrainSettings
from pocketlm.training.metrics import MetricsLogger


def run_training(
    end_round, script, flags, device, dtype, steps_per_round=1, examples_per_step=None
):
    """Run a training script, with a hook on its step log. The items are examples, or tokens."""
    log_step = MetricsLogger.log_step

    def log_step_and_report(metrics, step, lr, loss, grad_norm, token_count):
        log_step(metrics, step, lr, loss, grad_norm, token_count)
        if step % steps_per_round:
            return
        if examples_per_step:  # their tokens include padding, so no cost is reported
            end_round(examples_per_step * steps_per_round)
        else:
            cost = dict(dtype=dtype, flops=metrics.flops_per_token)
            end_round(token_count * steps_per_round, cost=cost)

    MetricsLogger.log_step = log_step_and_report
    flags = [*flags, "--eval-every", 10**6, "--device", device, "--dtype", dtype]
    importlib.import_module(f"pocketlm.{script}").main([*map(str, flags)])


def load_engine(ckpt, device, dtype="auto", quantize=None, compile=False):
    """Load a model as sample.py does for its default --max-new-tokens."""
    checkpoint = open_checkpoint(ckpt)
    model, device_config = load_for_inference(checkpoint, device, dtype, quantize, True, compile)
    return create_engine(model, checkpoint.tokenizer, compile), device_config


def run_generation(
    end_round,
    prompt_length,
    new_tokens,
    batch_size=1,
    use_cache=True,
    reuse_prefill=False,
    **load_options,
):
    """Speculation is off, as it would gain from the repetitive prompt."""
    engine, device_config = load_engine(**load_options)
    config = engine.model.config
    engine.tokenizer.stop_token_ids = set()
    # A random model's tokenizer is small, but the peers sample from all the logits.
    engine.tokenizer.vocab_size = config.vocab_size
    with torch.device("meta"):  # quantized weights are not parameters
        parameter_count = count_parameters(build_model(config))
    is_float16 = any(isinstance(module, Float16Linear) for module in engine.model.modules())
    itemsize = 2 if is_float16 else device_config.dtype.itemsize
    weight_bytes = parameter_count * (1 if load_options.get("quantize") else itemsize)
    model_sizes = parameter_count, config.vocab_size * config.width, weight_bytes
    cost = estimate_generation_cost(*model_sizes, prompt_length, new_tokens, batch_size)
    cost["dtype"] = format_dtype(device_config.dtype)

    prompts = [make_prompt_ids(prompt_length)] * batch_size
    while True:
        if not reuse_prefill:
            engine.cache.lengths = [0] * len(engine.cache.lengths)
        if use_cache:
            list(engine.generate(prompts, GenerationConfig(new_tokens, speculate=False), set()))
        else:
            sequence = prompts[0].copy()
            for _ in range(new_tokens):
                [(_, token)] = engine.generate([sequence], GenerationConfig(1), set())
                sequence.append(token)
                engine.cache.lengths = [0]
        item_count = batch_size * (new_tokens if new_tokens > 1 else prompt_length)
        end_round(item_count, cost=cost if use_cache else None)


def run_batch_generation(end_round, ckpt, device, data, new_tokens):
    """The first round loads the model, and the second answers every record of `data`."""
    engine, _ = load_engine(ckpt, device)
    end_round(0)
    config = GenerationConfig(new_tokens, temperature=0)
    encoder = PromptEncoder(engine.tokenizer, engine.model.config.context)
    texts = map(get_prompt_text, json.loads(Path(data).read_bytes()))
    prompts = [encoder.encode([make_user_message(text)], config) for text in texts]
    complete_prompts(engine, prompts, config, SampleSettings.batch_size)
    end_round(len(prompts))


def run_answers(end_round, ckpt, device, prompts, new_tokens, **keywords):
    """Each round answers one prompt, prefill included. The first is the warmup."""
    model = pocketlm.load_model(ckpt, device=device)
    for prompt in prompts:
        model.generate([make_user_message(prompt)], max_new_tokens=new_tokens, seed=0, **keywords)
        end_round(1)


def run_multiple_choice(end_round, ckpt, device, data):
    """The first round only imports. The second loads the model and scores the questions."""
    end_round(0)
    metrics = evaluate(EvaluateSettings(ckpt=ckpt, device=device, data=[data]))
    end_round(1, accuracy=metrics["accuracy"] / 100)


def run_preprocessing(end_round, path, merges, megabytes):
    """The first round only imports. The second goes from the text file to the token files."""
    end_round(0)
    settings = TrainSettings(data=[path], merges=merges)
    data = PretrainingData(settings)
    data.compute_statistics()  # train.py reads them first, and they are cached too
    data.tokenize(data.train_tokenizer(settings))
    end_round(megabytes)
