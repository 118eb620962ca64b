"""UQFF 1.0 to 1.2. A model in this format, an *export*, is a folder with three kinds of file.

- The `.uqff` shards are safetensors containers that hold the layers, each under its own name.
- `residual.safetensors` holds all other tensors, such as the norms.
- `uqff_report.json` lists the sets of shards, of which there is one for each quantization.
"""
