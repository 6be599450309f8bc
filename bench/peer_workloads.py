"""The workloads of the peer implementations, each with the fastest settings that we found."""

import copy
import importlib
import itertools
import json
import os
import random
import runpy
import sys
from pathlib import Path

import torch

EXAMPLES_PER_STEP = 16


def make_prompt_ids(length):
    return [100 + index % 100 for index in range(length)]


def get_prompt_text(record):
    return "\n".join(filter(None, [record["instruction"], record.get("input")]))


def estimate_generation_cost(
    parameter_count, head_parameter_count, weight_bytes, prompt_length, new_tokens, batch_size
):
    """Return the FLOPs and the bytes read per token, without attention."""
    if new_tokens == 1:  # a prefill applies the LM head to the last position only
        return dict(
            flops=2 * (parameter_count - head_parameter_count),
            byte_count=weight_bytes / prompt_length,
        )
    return dict(flops=2 * parameter_count, byte_count=weight_bytes / batch_size)


def run_nanogpt_training(end_round, checkout, flags, device, dtype, shape, steps_per_round):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = itertools.count(1)
    tokens_per_step = shape["context"] * shape["batch_size"] * shape.get("grad_accum", 1)
    attention_flops = 12 * shape["layers"] * shape["width"] * shape["context"]

    def report_step(optimizer, *_):
        if next(steps) % steps_per_round == 0:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            flops = 6 * sum(weight.numel() for weight in weights) + attention_flops
            # On CUDA, nanoGPT's float32 is TF32, whose limit is not measured.
            cost = (
                None if (device, dtype) == ("cuda", "float32") else dict(dtype=dtype, flops=flops)
            )
            end_round(tokens_per_step * steps_per_round, cost=cost)

    register_optimizer_step_post_hook(report_step)
    os.chdir(checkout)
    sys.path.insert(0, checkout)
    flags = [f"--device={device}", f"--dtype={dtype}", f"--compile={device == 'cuda'}", *flags]
    sys.argv = ["train.py", *flags]
    runpy.run_path("train.py", run_name="__main__")


def run_nanogpt_sampling(end_round, checkout, device, dtype, new_tokens):
    module = runpy.run_path(str(Path(checkout, "model.py")))
    shape = dict(block_size=64, vocab_size=65, n_layer=4, n_head=4, n_embd=128, bias=False)
    model = module["GPT"](module["GPTConfig"](**shape)).to(device, getattr(torch, dtype)).eval()
    while True:
        model.generate(torch.zeros(1, 1, dtype=torch.long, device=device), new_tokens, 0.8, 200)
        end_round(new_tokens)


@torch.no_grad()
def run_gpt_fast_decoding(end_round, checkout, shape, device, dtype, prompt_length, new_tokens):
    """Run gpt-fast's decoding loop as with --compile. Omitting the prefill favors gpt-fast."""
    sys.path.insert(0, checkout)
    generation, modeling = map(importlib.import_module, ["generate", "model"])
    names = dict(context="block_size", vocab_size="vocab_size", layers="n_layer", heads="n_head")
    names |= dict(width="dim", mlp_width="intermediate_size", kv_heads="n_local_heads")
    config = modeling.ModelArgs(**{name: shape[key] for key, name in names.items()})
    with torch.device(device):
        model = modeling.Transformer(config).to(getattr(torch, dtype)).eval()
        model.setup_caches(1, prompt_length + new_tokens)

    if device == "cuda":  # the memory of the float32 initialization is not gpt-fast's
        torch.cuda.reset_peak_memory_stats()
    # Inductor cannot compile gpt-fast's attention mask for a CPU, so a dry run only traces it.
    options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "aot_eager"}
    generation.decode_one_token = torch.compile(
        generation.decode_one_token, fullgraph=True, **options
    )
    weight_bytes = sum(w.nbytes for w in model.parameters()) - model.tok_embeddings.weight.nbytes
    while True:
        token = torch.tensor([[100]], dtype=torch.int, device=device)
        position = torch.tensor([prompt_length], dtype=torch.int, device=device)
        generation.decode_n_tokens(model, token, position, new_tokens, temperature=0.8, top_k=50)
        end_round(new_tokens, cost=dict(dtype=dtype, byte_count=weight_bytes))


def load_model(name, dtype, device="cpu", **overrides):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype), **overrides)
    return model.to(device), AutoTokenizer.from_pretrained(name)


def sample_tokens(model, tokens, count, **options):
    model.generation_config.eos_token_id = None
    options |= dict(do_sample=True, temperature=0.8, top_k=50, pad_token_id=0, max_new_tokens=count)
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return output[:, tokens.shape[1] :]


@torch.no_grad()
def run_transformers_generation(
    end_round,
    ckpt,
    dtype,
    device,
    prompt_length,
    new_tokens,
    batch_size=1,
    reuse_prefill=False,
    compile=False,
):
    model, _ = load_model(ckpt, dtype, device)
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    model_sizes = model.num_parameters(), model.lm_head.weight.numel(), weight_bytes
    cost = estimate_generation_cost(*model_sizes, prompt_length, new_tokens, batch_size)
    tokens = torch.tensor([make_prompt_ids(prompt_length)] * batch_size, device=device)
    # With a static cache on CUDA, `generate` compiles its decoding step, with CUDA graphs.
    options = {"cache_implementation": "static"} if compile else {}
    if reuse_prefill:
        options["past_key_values"] = model(tokens[:, :-1], logits_to_keep=1).past_key_values
    while True:
        output = sample_tokens(model, tokens, new_tokens, **copy.deepcopy(options))
        end_round((output if new_tokens > 1 else tokens).numel(), cost=cost | {"dtype": dtype})


def run_transformers_batch_generation(end_round, ckpt, dtype, device, data, new_tokens, batch_size):
    """The first round loads the model. The second answers the records, sorted by length."""
    model, tokenizer = load_model(ckpt, dtype, device)
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.eos_token
    end_round(0)
    texts = map(get_prompt_text, json.loads(Path(data).read_bytes()))
    conversations = [[{"role": "user", "content": text}] for text in texts]
    encoded = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)
    prompts = sorted(encoded["input_ids"], key=len)
    for start in range(0, len(prompts), batch_size):
        batch = tokenizer.pad(
            {"input_ids": prompts[start : start + batch_size]}, return_tensors="pt"
        )
        output = model.generate(**batch.to(device), do_sample=False, max_new_tokens=new_tokens)
        tokenizer.batch_decode(output)
    end_round(len(prompts))


def run_transformers_answers(end_round, ckpt, dtype, device, prompts, new_tokens, draft_length):
    """Each round answers one prompt greedily, with prompt lookup unless `draft_length` is None."""
    model, tokenizer = load_model(ckpt, dtype, device)
    options = dict(
        do_sample=False, max_new_tokens=new_tokens, prompt_lookup_num_tokens=draft_length
    )
    for prompt in prompts:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokenizer.batch_decode(model.generate(**inputs.to(device), **options))
        end_round(1)


def run_lm_eval(end_round, ckpt, dtype, device, data, batch_size):
    """The first round only imports. The second loads the model and scores ARC's prompts."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    end_round(0)
    questions = [json.loads(line) for line in Path(data).read_bytes().splitlines()]
    requests = [
        Instance("loglikelihood", {}, (f"Question: {q['question']}\nAnswer:", f" {choice}"), index)
        for q in questions
        for index, choice in enumerate(q["choices"])
    ]
    model = HFLM(ckpt, dtype=dtype, device=device, batch_size=batch_size)
    scores, correct_count = (score for score, _ in model.loglikelihood(requests)), 0
    for question in questions:
        choice_scores = [next(scores) for _ in question["choices"]]
        correct_count += choice_scores.index(max(choice_scores)) == question["answer"]
    end_round(1, accuracy=correct_count / len(questions))


def load_lora_model(name, dtype, device, is_tuned=True):
    """`is_tuned` optimizes GPT-2 for speed: a fused GELU, and no dropout in the base model."""
    from peft import LoraConfig, get_peft_model

    overrides = {}
    if is_tuned and name == "gpt2":
        overrides = dict(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
        overrides["activation_function"] = "gelu_pytorch_tanh"
    model, tokenizer = load_model(name, dtype, device, **overrides)
    config = LoraConfig(r=8, lora_alpha=32, lora_dropout=0.1, target_modules="all-linear")
    return get_peft_model(model, config, autocast_adapter_dtype=False), tokenizer


def tokenize_examples(tokenizer, path):
    """Return the `input_ids` and `labels` of each record. Only the answers have labels."""
    examples = []
    for record in json.loads(Path(path).read_bytes()):
        prompt = tokenizer.encode(f"Instruction: {get_prompt_text(record)}\nOutput:")
        answer = [*tokenizer.encode(" " + record["output"]), tokenizer.eos_token_id]
        examples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return examples


def compute_losses(model, examples, batch_size, padded_length=None):
    """Yield each micro-batch's term of the mean loss. Right padding needs no attention mask."""
    label_count = sum(label >= 0 for example in examples for label in example["labels"])
    for start in range(0, len(examples), batch_size):
        group = examples[start : start + batch_size]
        length = padded_length or max(len(example["labels"]) for example in group)
        batch = {
            key: torch.tensor([(e[key] + [padding] * length)[:length] for e in group]).to(
                model.device
            )
            for key, padding in [("input_ids", 0), ("labels", -100)]
        }
        yield model(**batch, use_cache=False, num_items_in_batch=label_count).loss


def run_peft_training(
    end_round,
    base,
    data,
    dtype,
    device,
    batch_size=4,
    is_tuned=True,
    steps_per_round=1,
    steps=10**6,
    val_data=None,
):
    """With `val_data`, there is one round: all the steps, and then the loss on its answers."""
    torch.manual_seed(0)
    model, tokenizer = load_lora_model(base, dtype, device, is_tuned)
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 2e-4, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    examples, generator = tokenize_examples(tokenizer, data), random.Random(0)
    mean_length = sum(len(example["labels"]) for example in examples) / len(examples)
    epochs = (generator.sample(examples, len(examples)) for _ in itertools.count())
    stream = itertools.chain.from_iterable(epochs)
    for step in range(1, steps + 1):
        step_examples = list(itertools.islice(stream, EXAMPLES_PER_STEP))
        for loss in compute_losses(model, step_examples, batch_size, None if is_tuned else 128):
            loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if not val_data and step % steps_per_round == 0:
            end_round(EXAMPLES_PER_STEP * steps_per_round, tokens_per_example=mean_length)
    model.float().eval().requires_grad_(False)
    loss = sum(compute_losses(model, tokenize_examples(tokenizer, val_data), batch_size))
    end_round(EXAMPLES_PER_STEP * steps, loss=float(loss))


def run_trl_trainer(end_round, trainer_class, config_class, model, tokenizer, rows, **options):
    from datasets import Dataset
    from transformers import TrainerCallback

    class StepReporter(TrainerCallback):
        def on_step_end(self, *_, **__):
            end_round(EXAMPLES_PER_STEP)

    config = config_class(
        "trl",
        gradient_accumulation_steps=EXAMPLES_PER_STEP // options["per_device_train_batch_size"],
        max_steps=1000,
        bf16=model.dtype == torch.bfloat16,
        use_cpu=model.device.type == "cpu",
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        report_to="none",
        **options,
    )
    data = dict(train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    trainer_class(model, args=config, callbacks=[StepReporter()], **data).train()


def run_trl_sft(end_round, base, data, dtype, device, batch_size):
    from trl import SFTConfig, SFTTrainer

    rows = [
        {"prompt": f"Instruction: {get_prompt_text(r)}\nOutput:", "completion": " " + r["output"]}
        for r in json.loads(Path(data).read_bytes())
    ]
    options = dict(per_device_train_batch_size=batch_size, completion_only_loss=True)
    model, tokenizer = load_model(base, dtype, device)
    run_trl_trainer(end_round, SFTTrainer, SFTConfig, model, tokenizer, rows, **options)


def run_trl_dpo(end_round, base, data, dtype, device):
    """The reference model's log-probabilities are precomputed, as in pocketlm."""
    from trl import DPOConfig, DPOTrainer

    rows = [
        {
            "prompt": [{"role": "user", "content": get_prompt_text(record)}],
            "chosen": [{"role": "assistant", "content": record["chosen"]}],
            "rejected": [{"role": "assistant", "content": record["rejected"]}],
        }
        for record in json.loads(Path(data).read_bytes())
    ]
    options = dict(per_device_train_batch_size=4, precompute_ref_log_probs=True)
    options["disable_dropout"] = False
    model, tokenizer = load_lora_model(base, dtype, device)
    run_trl_trainer(end_round, DPOTrainer, DPOConfig, model, tokenizer, rows, **options)


if __name__ == "__main__":  # from the start of a process to its first token
    model, tokenizer = load_model(*sys.argv[1:])
    prompt = tokenizer("Hello", return_tensors="pt").input_ids
    print(tokenizer.decode(sample_tokens(model, prompt, 1)[0]))
