"""The command `shunt`, and the commands that read a job's settings without training it."""
