"""The guard: what knows prompts, answers and rewards, and nothing of tokens or gradients."""
