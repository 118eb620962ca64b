"""The rules of mlx_lm, which runs models on MLX."""
