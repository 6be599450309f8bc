"""Text to token ids and back: BPE training, tokenizers and chat templates."""
