"""Turns planned output files into real ones.

A job such as `quantize` is a `recipe`, which plans its files. `execute` runs it: it has `fill`
write each file in a staging folder, on the threads of `workers` or on a Ray `cluster`, and then
publishes the files together. Such a job can be interrupted and resumed.

Tensors that a caller holds in memory take a shorter way, through `uqff.save` or the `writer`.
They are checked in `arguments`, laid out by `destinations`, and written by `one_pass`.
"""
