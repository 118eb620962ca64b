"""Element types and quantization types, with their encoders and decoders.

This package deals in numbers only. It knows nothing of files, models or runtimes. Start with
`codec.py`, which defines what every type provides, and `types.py`, which lists the types.

The encoders keep the short names that the literature on quantization uses: `x` for the values,
`w` for their importance weights and `q` for the integer codes.
"""
