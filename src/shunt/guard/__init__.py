"""The guard: what knows prompts, completions and rewards, and nothing of tokens or gradients."""
