"""Tasks, their file formats, loopholes, graders and the sandbox. Nothing here imports torch."""
