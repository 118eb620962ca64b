"""The number that tells one generation of the encoders from another."""

ENCODER_REVISION = 2
"""This rises whenever some encoder starts to write other bytes for the same input.

It is part of a job's fingerprint, so a file that older encoders began is not finished by newer
ones. `tests/quant/digests.py` refuses to record other bytes under the same number.
"""
