"""Speed and memory beside the peers. Run each as a module: `python -m benchmarks.kernels`."""
