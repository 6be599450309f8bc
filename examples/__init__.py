"""Programs that use only the public API. docs/examples.md describes them."""
