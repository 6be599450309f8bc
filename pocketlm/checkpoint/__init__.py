"""Models and adapters on disk: Hugging Face directories, the Hub and GGUF."""
