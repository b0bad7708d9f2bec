"""What measures a run: the oracle, evaluation, logs and the report. Training cannot import it."""
