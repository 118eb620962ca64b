"""safetensors: the file, its shards, and distributed checkpoints."""
