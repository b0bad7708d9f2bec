"""Built-in jobs that bring their own tasks. Each has a row in `trainer/config/catalog.py`."""
