"""Gates judge whether rollouts are suspect. Each has a row in `config/catalog.py`."""
