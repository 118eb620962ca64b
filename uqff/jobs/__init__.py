"""Whole jobs. All that write go one way: plan, fill, publish."""
