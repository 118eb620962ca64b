"""Numbers only: element types, quantization types, and their encoders and decoders."""
