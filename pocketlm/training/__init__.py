"""The parts of the training loop: settings, optimizer, loss, run directory and metrics."""
