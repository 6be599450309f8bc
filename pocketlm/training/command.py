"""The `main` of every training script: signals, limits, the final report and the exit code."""

import signal
import sys
from collections.abc import Callable, Sequence

from pocketlm import distributed, process
from pocketlm.cli import Arguments, format_command
from pocketlm.progress import logger
from pocketlm.tokenization.messages import dump_json
from pocketlm.training.config import LoopSettings
from pocketlm.training.finetuning import describe_examples
from pocketlm.training.run import TrainingResult


def run_training_command(
    function: Callable[[Arguments], TrainingResult],
    settings_class: type[LoopSettings],
    argv: Sequence[str] | None,
    defaults: Arguments | None = None,
) -> None:
    with process.run_command(settings_class, argv, defaults) as arguments:
        if arguments.get("dry_run"):
            for example in describe_examples(settings_class, arguments):
                process.print_text(dump_json(example))
            return
        process.configure_malloc()
        with process.handle_stop_signals(), process.limit_memory(arguments.get("device")):
            result = function(arguments)
            signal_number = process.stop_request.signal_number or signal.SIGTERM  # another rank's
        if not result.is_finished:
            command = format_command(settings_class.script, "--resume", result.output_directory)
            launcher = ", under torchrun as before" if distributed.get_world_size() > 1 else ""
            logger.info(f"Saved at step {result.step}. To resume{launcher}: {command}")
            sys.exit(128 + signal_number)
        if distributed.is_main_process():
            best, initial = result.best_validation_loss, result.initial_validation_loss
            if initial is not None:
                print(f"Validation loss {initial:.4f} before training, {best:.4f} after")
            print(f"Best validation loss {best:.4f}, at step {result.best_step}. To sample:")
            process.print_text(result.sample_command)
