"""Knowledge distillation: a small model learns to match a larger model's predictions.

python -m examples.distill

Hinton et al. 2015, "Distilling the Knowledge in a Neural Network". The text names one next token
at each position, while the teacher gives a probability for every token, which is a less noisy
target. For comparison, the same student also trains on the same batches without the teacher.

Shapes:  B batch size   T tokens per sequence   V vocabulary size   N tokens in a text
"""

import argparse
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F

import pocketlm

CONTEXT, BATCH_SIZE = 64, 8  # T and B
TEACHER_SHAPE: dict[str, Any] = {"layers": 2, "width": 128, "heads": 4, "mlp_width": 256}
STUDENT_SHAPE: dict[str, Any] = {"layers": 1, "width": 48, "heads": 2, "mlp_width": 96}
LEARNING_RATE = 1e-2
TEACHER_WEIGHT = 0.9  # of the teacher's term in the loss; the text's term has the rest
TEMPERATURE = 1.0  # above 1, the teacher's improbable tokens count for more
EVALUATION_COUNT = 4
MIN_TEXT_LENGTH = 5000  # characters


def read_texts(paths: list[str] | None) -> tuple[str, str]:
    """Return the training text, and the last twentieth as the validation text."""
    default_paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text = "".join(text for _, text in pocketlm.read_documents(paths or default_paths))
    if len(text) < MIN_TEXT_LENGTH:
        message = f"--data has {len(text):,} characters; give at least {MIN_TEXT_LENGTH:,}"
        raise pocketlm.UserError(message)
    split_index = len(text) * 19 // 20
    return text[:split_index], text[split_index:]


def compute_distillation_loss(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """KL(teacher ‖ student) = Σ p·(log p - log q), averaged over the rows of logits (B × T, V)."""
    teacher_log_probs = (teacher_logits / TEMPERATURE).log_softmax(dim=-1)  # log p
    student_log_probs = (student_logits / TEMPERATURE).log_softmax(dim=-1)  # log q
    divergences = (teacher_log_probs.exp() * (teacher_log_probs - student_log_probs)).sum(dim=-1)
    return divergences.mean() * TEMPERATURE**2  # the gradient scales with 1 / TEMPERATURE²


def compute_loss(student: nn.Module, teacher: nn.Module | None, windows: Tensor) -> Tensor:
    inputs, targets = windows[:, :-1], windows[:, 1:]  # (B, T) each
    student_logits = student(inputs).flatten(0, 1)  # (B × T, V)
    text_loss = F.cross_entropy(student_logits, targets.flatten())
    if teacher is None:
        return text_loss
    with torch.no_grad():  # the teacher is frozen
        teacher_logits = teacher(inputs).flatten(0, 1)
    teacher_loss = compute_distillation_loss(student_logits, teacher_logits)
    return (1 - TEACHER_WEIGHT) * text_loss + TEACHER_WEIGHT * teacher_loss


def measure_loss(model: pocketlm.LanguageModel, val_text: str) -> float:
    return pocketlm.evaluate_model(ckpt=model, texts=[val_text])["loss"]


def train_student(
    student: pocketlm.LanguageModel,
    teacher: nn.Module | None,
    tokens: Tensor,  # (N,)
    val_text: str,
    steps: int,
    seed: int,
) -> dict[int, float]:
    """Update the student's weights in place, and return the validation losses by step."""
    module = student.module
    optimizer = torch.optim.AdamW(module.parameters(), LEARNING_RATE, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)
    generator = torch.Generator().manual_seed(seed)  # so both students get the same batches
    val_losses = {}
    for step in range(1, steps + 1):
        starts = torch.randint(len(tokens) - CONTEXT, (BATCH_SIZE, 1), generator=generator)
        windows = tokens[starts + torch.arange(CONTEXT + 1)]  # (B, T + 1)
        loss = compute_loss(module, teacher, windows.to(module.lm_head.weight.device))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if step % max(steps // EVALUATION_COUNT, 1) == 0 or step == steps:
            val_losses[step] = measure_loss(student, val_text)
            print(f"  step {step}: validation loss {val_losses[step]:.4f}", flush=True)
    return val_losses


def plot_losses(curves: dict[str, dict[int, float]], teacher_loss: float, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, val_losses in curves.items():
        axes.plot(list(val_losses), list(val_losses.values()), "o-", label=label)
    axes.axhline(teacher_loss, color="gray", linestyle="--", label="Teacher")
    axes.set(xlabel="step", ylabel="validation loss")
    axes.legend()
    figure.savefig(path)


def run_experiment(
    paths: list[str] | None, out: Path, teacher_steps: int, steps: int, seed: int
) -> None:
    train_text, val_text = read_texts(paths)
    # `measure_loss` validates, so these runs need no split, and only a brief evaluation.
    common: dict[str, Any] = dict(texts=[train_text], val_share=0, eval_tokens=CONTEXT)
    common |= dict(context=CONTEXT, batch_size=16, eval_every=teacher_steps, seed=seed)
    print("Teacher", flush=True)
    pocketlm.train_model(
        out=out / "teacher", merges=255, steps=teacher_steps, lr=0.01, **TEACHER_SHAPE, **common
    )
    teacher = pocketlm.load_model(out / "teacher")
    teacher_loss = measure_loss(teacher, val_text)
    print(f"  validation loss {teacher_loss:.4f}")

    # One step at a negligible learning rate gives random weights, with the teacher's vocabulary.
    pocketlm.train_model(
        out=out / "initial", tokenizer=out / "teacher", steps=1, lr=1e-9, **STUDENT_SHAPE, **common
    )
    tokens = torch.tensor(teacher.tokenizer.encode(train_text))
    curves = {}
    for label, module in ("Student alone", None), ("Student with the teacher", teacher.module):
        print(label, flush=True)
        student = pocketlm.load_model(out / "initial")
        curves[label] = train_student(student, module, tokens, val_text, steps, seed)
    student.save(out / "student")
    plot_losses(curves, teacher_loss, out / "loss.png")
    print(f"Wrote {out / 'student'} and {out / 'loss.png'}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Distill a larger model into a smaller one.")
    parser.add_argument("--data", nargs="+", help="files or directories (default: Python's stdlib)")
    parser.add_argument("--out", type=Path, default="runs/distill", help="output directory")
    parser.add_argument("--teacher-steps", type=int, default=400, help="the teacher's steps")
    parser.add_argument("--steps", type=int, default=500, help="each student's steps")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches")
    arguments = parser.parse_args(argv)
    if min(arguments.steps, arguments.teacher_steps) < 1:
        sys.exit("error: --steps and --teacher-steps must be at least 1")
    if arguments.out.exists():
        sys.exit(f"error: {arguments.out} exists; choose another --out")
    try:
        run_experiment(
            arguments.data, arguments.out, arguments.teacher_steps, arguments.steps, arguments.seed
        )
    except pocketlm.UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
