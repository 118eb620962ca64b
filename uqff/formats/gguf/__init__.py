"""GGUF, the container of llama.cpp: keys with typed values, and tensors."""
