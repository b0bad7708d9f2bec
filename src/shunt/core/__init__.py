"""What all parts use: records, errors, reading files, calling the user's functions, statistics. No torch."""
