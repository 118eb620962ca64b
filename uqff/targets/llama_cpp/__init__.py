"""llama.cpp, which loads GGUF."""
