"""The one model that every format opens into, and the lazy views over it."""
