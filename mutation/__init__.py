"""Measures the conformance cases by planting bugs in the minimal reader and writer of `spec/`."""
