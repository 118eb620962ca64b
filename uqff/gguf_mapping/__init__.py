"""The mapping between a checkpoint and a GGUF: tensor names, settings, rope and the tokenizer.

It runs both ways, so both `uqff.sources` and `uqff.targets` build on it. What is particular to one
architecture stands in that architecture's `GgufForm`.
"""
