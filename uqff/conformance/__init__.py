"""The generators of models and conformance cases, and the runner of the suite."""
