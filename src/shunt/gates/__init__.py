"""Gates pick each rollout's route."""
