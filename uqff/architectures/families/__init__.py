"""One module for each family of architectures. The registry reads the `ARCHITECTURES` of each."""
