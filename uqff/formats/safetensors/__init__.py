"""The safetensors format: single files, sharded checkpoints, and PyTorch's distributed ones.

A file, here called a *container*, is an 8-byte length, a JSON header of that length, and then the
payloads. The header has an *entry* for each tensor, with its dtype, shape and range of bytes. UQFF
shards are such containers too.
"""
