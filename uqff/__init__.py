"""UQFF, safetensors and GGUF."""
