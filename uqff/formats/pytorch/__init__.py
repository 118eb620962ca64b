"""The zip files that `torch.save` writes, read without torch and without running anything.

`archive.py` finds the members of the zip file, `pickles.py` turns its pickle into inert values,
`state_dict.py` finds the tensors among them, and `tensors.py` and `strides.py` make their views.
`reading.py` takes a file through all of that. `spec/pytorch.md` describes what is read.
"""
