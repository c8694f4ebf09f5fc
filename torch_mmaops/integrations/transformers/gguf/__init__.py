"""Presents a GGUF model as a transformers checkpoint: its config, names and order of rows."""
