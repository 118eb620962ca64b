"""The conformance cases, and the runner that takes an implementation through them."""
