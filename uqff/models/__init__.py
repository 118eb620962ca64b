"""What is known about model architectures: their tensors, their names in each format, and how they are quantized."""
