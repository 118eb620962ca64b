"""What a model is in GGUF: its names, keys and tokenizer, from a checkpoint's and back."""
