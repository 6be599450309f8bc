"""From files to batches: corpora for pretraining, and records for fine-tuning."""
