"""The library's verbs and their results, and how a job chooses each layer's type."""
