"""GGUF, the file format of llama.cpp: a header of typed keys and tensors, and then the payloads.

This package knows only the container. What the keys and tensor names mean is decided above it.
"""
