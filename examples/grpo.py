"""Reinforcement learning with GRPO: sample answers, score them, and make the better ones likelier.

python -m examples.grpo

Shao et al. 2024, "DeepSeekMath". The initial model is that of reasoning.py, but half of its
training answers skip the chain of thought, so it often guesses. The reward checks only the final
number, and that suffices to make the model write out the columns.

Shapes:  P prompts   G samples per prompt   B = P × G   T tokens   V vocabulary size
"""

import argparse
import sys
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import pocketlm
from examples import reasoning

PROMPT_COUNT, GROUP_SIZE = 8, 8  # P and G
UPDATES_PER_BATCH = 2  # optimizer steps on each batch of samples
LEARNING_RATE, CLIP_EPSILON = 2e-4, 0.2
# The policy gradient needs samples from the model's own distribution, so nothing may reshape it.
SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}


def compute_reward(problem: reasoning.Problem, answer: str) -> float:
    """Replace this function to teach something else. It need not be differentiable."""
    return float(reasoning.is_correct(problem, answer))


def compute_advantages(rewards: Tensor) -> Tensor:
    """Standardize the rewards (P, G) within each group, whose mean replaces PPO's value model."""
    centered = rewards - rewards.mean(dim=1, keepdim=True)
    return (centered / (rewards.std(dim=1, keepdim=True) + 1e-4)).flatten()  # (B,)


def compute_loss(
    module: nn.Module, completions: list[pocketlm.Completion], advantages: Tensor
) -> Tensor:
    """PPO's clipped objective, negated and averaged over all sampled tokens."""
    device = advantages.device
    # Padding is on the right, so under causal attention no real token attends to it.
    sequences = [torch.tensor(c.prompt_token_ids + c.token_ids) for c in completions]
    tokens = pad_sequence(sequences, batch_first=True).to(device)  # (B, T + 1)
    is_sampled = torch.zeros_like(tokens, dtype=torch.bool)
    for row, completion in enumerate(completions):
        is_sampled[row, len(completion.prompt_token_ids) : len(sequences[row])] = True

    logits = module(tokens[:, :-1])  # (B, T, V)
    log_probs = logits.log_softmax(dim=-1).gather(-1, tokens[:, 1:, None])[..., 0]  # (B, T)
    # From here on, a tensor has one value per sampled token.
    old_log_probs = torch.tensor([p for c in completions for p in c.log_probabilities]).to(device)
    ratios = (log_probs[is_sampled[:, 1:]] - old_log_probs).exp()  # 1 until the weights change
    token_advantages = advantages.repeat_interleave(is_sampled.sum(dim=1))
    # A ratio that has already moved by CLIP_EPSILON in the rewarded direction gets no gradient.
    clipped_ratios = ratios.clamp(1 - CLIP_EPSILON, 1 + CLIP_EPSILON)
    return -torch.minimum(ratios * token_advantages, clipped_ratios * token_advantages).mean()


def train_policy(model: pocketlm.LanguageModel, steps: int, seed: int) -> dict[str, list[float]]:
    """Update the model's weights in place, and return each step's metrics."""
    module = model.module
    optimizer = torch.optim.AdamW(module.parameters(), LEARNING_RATE, weight_decay=0.0)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)
    all_problems = reasoning.make_problems("train", steps * PROMPT_COUNT, seed + 1)
    history: dict[str, list[float]] = {"mean reward": [], "mean tokens per answer": []}

    for step in range(steps):
        problems = all_problems[step * PROMPT_COUNT : (step + 1) * PROMPT_COUNT]
        completions = model.complete(  # a flat list, with each prompt's G samples in turn
            [reasoning.make_conversation(problem) for problem in problems],
            num_samples=GROUP_SIZE,
            max_new_tokens=reasoning.MAX_ANSWER_TOKENS,
            seed=seed * steps + step,
            **SAMPLING,
        )
        rewards = [
            compute_reward(problems[index // GROUP_SIZE], completion.text)
            for index, completion in enumerate(completions)
        ]
        advantages = compute_advantages(torch.tensor(rewards).float().view(-1, GROUP_SIZE))
        for _ in range(UPDATES_PER_BATCH):
            loss = compute_loss(module, completions, advantages.to(module.lm_head.weight.device))
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
        scheduler.step()

        history["mean reward"].append(mean(rewards))
        history["mean tokens per answer"].append(mean(len(c.token_ids) for c in completions))
        summary = ", ".join(f"{name} {values[-1]:.2f}" for name, values in history.items())
        print(f"step {step + 1}: {summary}", flush=True)
    return history


def plot_history(history: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(1, len(history)), history.items(), strict=True):
        axes.plot(range(1, len(values) + 1), values)
        axes.set(xlabel="step", ylabel=name)
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Improve a model's addition with GRPO.")
    parser.add_argument("--out", type=Path, default="runs/grpo", help="output directory")
    parser.add_argument("--ckpt", help="initial model (default: train one)")
    parser.add_argument("--sft-steps", type=int, default=280, help="steps of the initial model")
    parser.add_argument("--steps", type=int, default=25, help="batches of samples")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the samples")
    arguments = parser.parse_args(argv)
    out, seed = arguments.out, arguments.seed
    if min(arguments.steps, arguments.sft_steps) < 1:
        sys.exit("error: --steps and --sft-steps must be at least 1")
    if out.exists():
        sys.exit(f"error: {out} exists; choose another --out")
    try:
        if arguments.ckpt:
            model = pocketlm.load_model(arguments.ckpt)
        else:
            print("Training the initial model", flush=True)
            model = reasoning.train_adder(out / "initial", arguments.sft_steps, 0.5, seed)
        before = reasoning.measure_accuracy(model, seed=seed, **SAMPLING)
        history = train_policy(model, arguments.steps, seed)
        after = reasoning.measure_accuracy(model, seed=seed, **SAMPLING)
        print(f"Sampled accuracy on unseen problems: {before:.1%} before, {after:.1%} after")
        model.save(out / "final")
        plot_history(history, out / "reward.png")
        print(f"Wrote {out / 'final'} and {out / 'reward.png'}")
    except pocketlm.UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
