"""What each model architecture is: its tensors, their roles, and how the runtimes treat it.

Each file in `families/` describes related architectures, and nothing else needs to change for a
new one. Code outside this package asks `registry` for a config's description, `blueprint` for the
tensors that a config calls for, and `classifier` for the role of a tensor. It never looks at a
`model_type` or at the spelling of a name itself.
"""
