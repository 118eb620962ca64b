"""The readers and writers of the file formats: safetensors, UQFF 0.x and 1.x, and GGUF.

A reader checks a file's whole header and returns lazy views of its tensors. A writer takes views
and returns a plan of where each byte goes. Neither knows anything about model architectures.
"""
