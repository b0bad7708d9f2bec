"""The two LoRA blocks, their views, and export."""
