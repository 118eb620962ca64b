"""The one model that every format opens into, and the lazy views over it.

A `Model` (model.py) maps names to views. A `View` (view.py) is a tensor that makes any range of
its bytes on demand, and arrange.py and recode.py build new views from old ones. A writer lays
views out in an `OutputFile` (plan.py). Users see none of these, but `Checkpoint` and `Tensor`.
"""
