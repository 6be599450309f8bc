"""Log a run's metrics to metrics.jsonl, the progress bar, loss.png and TensorBoard."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from pocketlm import distributed
from pocketlm.device import get_peak_flops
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
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "peak_memory_mb": "peak memory {:,.0f} MB",
}
GPU_FLUSH_INTERVAL = 10  # steps; reading a value from a GPU synchronizes it with the host
PLOT_INTERVAL = 60  # seconds


def format_metrics(row: dict[str, Any]) -> str:
    return ", ".join(spec.format(row[key]) for key, spec in LOG_FORMATS.items() if key in row)


def check_finite(value: float, step: int, settings: LoopSettings) -> None:
    if not math.isfinite(value):
        raise UserError(
            f"the loss is not finite at step {step}; any earlier checkpoint is intact. Start again "
            f"with a lower --lr than {settings.lr:g}, more --warmup or --dtype float32"
        )


def estimate_flops_per_token(model: Model, context: int) -> float:
    """A weight costs 2 FLOPs forward, 2 for the input's gradient and, if trained, 2 for its own."""
    attention_flops = 12 * model.config.layers * model.config.width * context
    return 4 * count_parameters(model) + 2 * count_parameters(model, True) + attention_flops


class MetricsLogger:
    def __init__(self, run: Run[Any], settings: LoopSettings, flops_per_token: float) -> None:
        self.directory, self.path = run.directory, run.directory / "metrics.jsonl"
        self.settings, self.device = settings, run.device_config.device
        self.flops_per_token = flops_per_token
        self.rows: list[dict[str, Any]] = []
        self.pending_steps: list[tuple[int, float, Tensor, Tensor]] = []  # still on the device
        self.tensorboard = None
        if distributed.is_main_process():
            self.truncate_log(run.state.step, run.state.evaluated_step)
            if settings.tensorboard:
                library = import_optional("torch.utils.tensorboard", "tensorboard", "--tensorboard")
                log_directory, next_step = run.directory / "tensorboard", run.state.step + 1
                self.tensorboard = library.SummaryWriter(log_directory, purge_step=next_step)
        total = None if settings.steps == MAX_STEPS else settings.steps
        self.progress = ProgressBar("Training", total, "step", run.state.step)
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
            check_finite(loss_sum, step, self.settings)
            row = {"train_loss": loss_sum / distributed.get_world_size(), "lr": lr} | throughput
            if math.isfinite(grad_norm):  # in float16 it can overflow, and the step is skipped
                row["grad_norm"] = grad_norm
            self.write_row(step, row)
            self.progress.update(1, format_metrics(row))

    def measure_throughput(self) -> dict[str, float]:
        tokens_per_second = self.token_count / self.seconds
        row: dict[str, float] = {"tokens_per_second": round(tokens_per_second)}
        if peak_flops := get_peak_flops(self.device):  # model FLOPs utilization
            flops = tokens_per_second * self.flops_per_token / distributed.get_world_size()
            row["mfu"] = round(flops / peak_flops, 4)
        if self.device.type == "cuda":
            row["peak_memory_mb"] = round(torch.cuda.max_memory_allocated(self.device) / 1e6)
        return row

    def get_seconds_per_token(self) -> float:
        return self.seconds / max(self.token_count, 1)

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        self.flush()
        yield
        self.last_flush_time = time.perf_counter()

    def log_evaluation(self, step: int, scores: dict[str, float], preview: str) -> None:
        row = {key: score for key, score in scores.items() if key in LOG_FORMATS}
        row["val_loss"] = scores["loss"]
        previous_row = self.rows[-1] if self.rows else {}
        logger.info(f"step {step}: {format_metrics(previous_row | row)}")
        if preview:
            logger.info(f"  sample: {preview!r}")
        self.write_row(step, row)
        if time.perf_counter() - self.last_plot_time > PLOT_INTERVAL:
            self.plot_losses()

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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.progress.close()
        if self.tensorboard:
            self.tensorboard.close()
