"""UQFF 1.0 to 1.2: safetensors shards of named layers, a residual and a report."""
