import math
from pathlib import Path

import pytest
import torch

from finetune_dpo import compute_dpo_losses, compute_log_ratios
from helpers import CPU_FLOAT32, load_checkpoint, randomize_weights, read_metric, write_records
from pocketlm.data.batch import pack_examples
from pocketlm.data.columns import ColumnMapping
from pocketlm.data.records import load_records
from pocketlm.data.sft import tokenize_records
from pocketlm.tokenization.chat_template import ChatTemplate
from pocketlm.training.losses import compute_sequence_log_probabilities
from pocketlm.training.run import read_stored_run
from reference_models import load_reference_model

PAIRS = [
    {"prompt": f"Tell me about {n}.", "chosen": f"The cat likes {n}.", "rejected": "The fox."}
    for n in range(60)
]


def test_the_loss_equals_trls(trained_runs):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    transformers, base = pytest.importorskip("transformers"), trained_runs["llama"]
    reference, tokenizer = load_checkpoint(base)
    policy = randomize_weights(load_checkpoint(base)[0])
    path = write_records("a.jsonl", PAIRS[8:12])
    records = load_records([path], "utf-8", ColumnMapping(()), is_preference=True)
    batch = pack_examples(tokenize_records(records, ChatTemplate(tokenizer), 64))
    policy_ratios, reference_ratios = (
        compute_log_ratios(compute_sequence_log_probabilities(model, batch, CPU_FLOAT32))
        for model in (policy, reference)
    )
    losses = compute_dpo_losses(policy_ratios - reference_ratios, beta=0.3)

    trl_policy = load_reference_model(base)
    trl_policy.model.load_state_dict(policy.state_dict(), strict=False)
    rows = [
        {
            "prompt": f"Instruction: {pair['prompt']}\nOutput:",
            "chosen": " " + pair["chosen"],
            "rejected": " " + pair["rejected"],
        }
        for pair in PAIRS[8:12]
    ]
    trl_tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    trl_tokenizer.pad_token = trl_tokenizer.eos_token
    trainer = trl.DPOTrainer(
        trl_policy,
        load_reference_model(base),
        trl.DPOConfig("trl", beta=0.3, use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=trl_tokenizer,
    )
    trl_batch = trainer.data_collator(list(trainer.train_dataset))
    expected = trainer.compute_loss(trainer.model, trl_batch)
    assert (losses - math.log(2)).abs().max() > 0.05  # the policy must differ from the reference
    torch.testing.assert_close(losses.mean(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("flags", [["--lr", 1e-3, "--dropout", 0], ["--full"]])
def test_dpo_starts_from_an_adapter_and_ranks_validation_pairs(run_script, trained_runs, flags):
    records = [{"prompt": pair["prompt"], "completion": pair["rejected"]} for pair in PAIRS]
    lora_flags = ["--data", write_records("a.jsonl", records), "--lr", 1e-3, "--epochs", 3]
    run_script("finetune_lora", "--base", trained_runs["llama"], *lora_flags)
    data_flags = ["--data", write_records("b.jsonl", PAIRS), "--dtype", "float32"]
    result = run_script("finetune_dpo", "--base", "runs/lora", *data_flags, *flags)
    assert read_metric("runs/dpo", "train_loss")[0] == pytest.approx(math.log(2), abs=1e-4)
    assert "ranked correctly 100.0%" in result.stderr
    assert read_metric("runs/dpo", "accuracy")[-1] == 1
    assert Path("runs/dpo/model.safetensors").exists() == ("--full" in flags)
    assert run_script("sample", "--ckpt", "--instruction", "Tell me.", "--max-new-tokens", 4).stdout


@pytest.mark.parametrize(("pair_count", "steps"), [(3, 1), (60, 4)])
def test_the_default_is_one_epoch_at_the_default_lr(run_script, trained_runs, pair_count, steps):
    path = write_records("a.jsonl", PAIRS[:pair_count])
    run_script("finetune_dpo", "--base", trained_runs["llama"], "--data", path)
    stored = read_stored_run(Path("runs/dpo"))
    assert (stored.state.step, stored.settings["lr"]) == (steps, 2e-4)


def test_full_rejects_lora_flags(run_expecting_error, trained_runs):
    flags = ["--base", trained_runs["llama"], "--data", write_records("a.jsonl", PAIRS)]
    assert "omit --rank" in run_expecting_error("finetune_dpo", *flags, "--full", "--rank", 4)
