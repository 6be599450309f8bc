"""Log a run's metrics to metrics.jsonl, the progress bar, loss.png and TensorBoard."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pocketlm import distributed
from pocketlm.data.batch import Batch
from pocketlm.errors import UserError, import_optional
from pocketlm.modeling import Model, count_parameters
from pocketlm.progress import ProgressBar, logger
from pocketlm.storage import write_atomically
from pocketlm.training.config import MAX_STEPS, LoopSettings
from pocketlm.training.run import Run

LOG_FORMATS = {
    "train_loss": "train loss {:.3f}",
    "val_loss": "val loss {:.3f}",
    "perplexity": "perplexity {:.1f}",
    "bits_per_byte": "bits/byte {:.3f}",
    "accuracy": "ranked correctly {:.1%}",
    "grad_norm": "grad norm {:.2f}",
    "lr": "lr {:.2g}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "peak_memory_mb": "peak memory {:,.0f} MB",
}
GPU_FLUSH_INTERVAL = 10  # steps; reading a value from a GPU synchronizes it with the host
PLOT_INTERVAL = 60  # seconds
# Dense 16-bit FLOP/s from NVIDIA's data sheets. The first key found in the GPU's name applies.
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12}
PEAK_FLOPS |= {"A100": 312e12, "V100": 125e12, "Tesla T4": 65e12}


def format_metrics(row: dict[str, Any]) -> str:
    formats = LOG_FORMATS | {key: key + " {:.4g}" for key in row if key not in LOG_FORMATS}
    return ", ".join(spec.format(row[key]) for key, spec in formats.items() if key in row)


def estimate_flops_per_token(model: Model, settings: LoopSettings) -> float:
    """A weight costs 2 FLOPs forward, 2 for the input's gradient and, if trained, 2 for its own."""
    context = settings.context if settings.has_fixed_shapes else 0  # examples are mostly short
    attention_flops = 12 * model.config.layers * model.config.width * context
    return 4 * count_parameters(model) + 2 * count_parameters(model, True) + attention_flops


class MetricsLogger:
    def __init__(self, run: Run[Any], model: Model, validation_batches: list[Batch]) -> None:
        self.directory, self.path = run.directory, run.directory / "metrics.jsonl"
        self.model, self.device = model, run.device_config.device
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else ""
        self.peak_flops = next((flops for key, flops in PEAK_FLOPS.items() if key in name), None)
        self.settings = settings = run.settings
        self.flops_per_token = estimate_flops_per_token(model, settings)
        self.validation_tokens = sum(batch.tokens.numel() for batch in validation_batches)
        self.rows: list[dict[str, Any]] = []
        self.pending_steps: list[tuple[int, float, Tensor, Tensor]] = []  # still on the device
        self.step, self.tensorboard = run.step, None
        if distributed.is_main_process():
            self.truncate_log(run.step, run.evaluated_step)
            if settings.tensorboard:
                library = import_optional("torch.utils.tensorboard", "tensorboard", "--tensorboard")
                log_directory, next_step = run.directory / "tensorboard", run.step + 1
                self.tensorboard = library.SummaryWriter(log_directory, purge_step=next_step)
        total = None if settings.steps == MAX_STEPS else settings.steps
        self.progress = ProgressBar("Training", total, "step", run.step)
        self.token_count, self.seconds = 0, 0.0  # of training, without evaluations and saves
        self.last_flush_time = self.last_plot_time = time.perf_counter()

    def truncate_log(self, step: int, evaluated_step: int) -> None:
        """Drop the rows that a killed run logged after its checkpoint, and any partial line."""
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        rows = map(json.loads, lines)
        self.rows = [r for r in rows if r["step"] <= (evaluated_step if "val_loss" in r else step)]
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_text("".join(json.dumps(row) + "\n" for row in self.rows))

    def log_step(self, step: int, lr: float, loss: Tensor, grad_norm: Tensor, tokens: int) -> None:
        self.step = step
        self.token_count += tokens * distributed.get_world_size()
        self.pending_steps.append((step, lr, loss, grad_norm))
        if loss.is_cpu or len(self.pending_steps) == GPU_FLUSH_INTERVAL:
            self.flush()

    def flush(self) -> None:
        if not self.pending_steps:
            return
        steps, lrs, losses, grad_norms = zip(*self.pending_steps, strict=True)
        loss_sums = distributed.all_reduce_sum(*torch.stack(losses).tolist())
        now, self.pending_steps = time.perf_counter(), []
        self.seconds += now - self.last_flush_time
        self.last_flush_time = now
        norms, throughput = torch.stack(grad_norms).tolist(), self.measure_throughput()
        for step, lr, loss_sum, grad_norm in zip(steps, lrs, loss_sums, norms, strict=True):
            self.check_finite(loss_sum, step)
            row = {"train_loss": loss_sum / distributed.get_world_size(), "lr": lr} | throughput
            if math.isfinite(grad_norm):  # in float16 it can overflow, and the step is skipped
                row["grad_norm"] = grad_norm
            self.write_row(step, row)
            self.progress.set_postfix_str(format_metrics(row), refresh=False)
            self.progress.update(1)

    def measure_throughput(self) -> dict[str, float]:
        tokens_per_second = self.token_count / self.seconds
        row: dict[str, float] = {"tokens_per_second": round(tokens_per_second)}
        if self.peak_flops:  # model FLOPs utilization
            flops = tokens_per_second * self.flops_per_token / distributed.get_world_size()
            row["mfu"] = round(flops / self.peak_flops, 4)
        if self.device.type == "cuda":
            row["peak_memory_mb"] = round(torch.cuda.max_memory_allocated(self.device) / 1e6)
        return row

    def estimate_evaluation_seconds(self) -> float:
        """An evaluation takes a third of training's time per token."""
        token_count = self.validation_tokens * distributed.get_world_size()
        return token_count * self.seconds / max(self.token_count, 1) / 3

    def check_finite(self, value: float, step: int) -> None:
        if not math.isfinite(value):
            raise UserError(
                f"the loss is not finite at step {step}; any earlier checkpoint is intact. Start "
                f"again with an --lr below {self.settings.lr:g}, more --warmup or --dtype float32"
            )

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Enclose an evaluation or a save, neither of which may get weights that have diverged."""
        self.flush()
        weights = [weight.detach() for weight in self.model.parameters() if weight.requires_grad]
        self.check_finite(float(torch.nn.utils.get_total_norm(weights)), self.step)
        yield
        self.last_flush_time = time.perf_counter()

    def log_evaluation(self, step: int, scores: dict[str, float]) -> None:
        self.check_finite(scores["loss"], step)
        row = {key: float(score) for key, score in scores.items() if key != "tokens"}
        row["val_loss"] = row.pop("loss")
        previous_row = self.rows[-1] if self.rows else {}
        shown = {key: value for key, value in (previous_row | row).items() if key != "step"}
        logger.info(f"step {step}: {format_metrics(shown)}")
        self.write_row(step, row)
        if time.perf_counter() - self.last_plot_time > PLOT_INTERVAL:
            self.plot_losses()

    def log_sample(self, text: str) -> None:
        logger.info(f"  sample: {text!r}")

    def write_row(self, step: int, row: dict[str, float]) -> None:
        self.rows.append({"step": step} | row)
        if distributed.is_main_process():
            with open(self.path, "a") as file:
                file.write(json.dumps(self.rows[-1]) + "\n")
        if self.tensorboard:
            for key, value in row.items():
                self.tensorboard.add_scalar(key, value, step)

    def plot_losses(self) -> None:
        if not distributed.is_main_process():
            return
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4))
        axes = figure.subplots()
        for key, label, style in ("train_loss", "training", "-"), ("val_loss", "validation", "o-"):
            rows = [row for row in self.rows if key in row]
            axes.plot([row["step"] for row in rows], [row[key] for row in rows], style, label=label)
        axes.set(xlabel="step", ylabel="loss")
        axes.grid(alpha=0.3)
        axes.legend(loc="upper right")
        try:
            with write_atomically(self.directory / "loss.png") as temporary_path:
                figure.savefig(temporary_path)
        except UserError as error:  # a failed plot must not end the run
            logger.warning(str(error))
        self.last_plot_time = time.perf_counter()

    def close(self) -> None:
        self.progress.close()
        if self.tensorboard:
            self.tensorboard.close()
