"""Methods to compare Shunt's with. Each has a row in `trainer/config/catalog.py`."""
