"""What each runtime needs of a model: mistral.rs 1.x and 0.x, llama.cpp and transformers.

`target.Target` is the contract, and `registry` lists the targets. Jobs and `verify` both ask the
same functions what a runtime cannot run, so the two cannot disagree.
"""
