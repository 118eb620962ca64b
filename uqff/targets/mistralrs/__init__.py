"""mistral.rs, which loads UQFF: version 1.x from release 0.8.4 on, and version 0.x before that.

An export holds *layers*, which are the matrices in its `.uqff` shards, and a *residual* of all
other tensors. The rules here were checked against release 0.9.5 on a CPU.
"""
