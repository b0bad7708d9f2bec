"""The methods: what becomes of flagged rollouts. Each is one file, and `base.py` says what one may do."""
