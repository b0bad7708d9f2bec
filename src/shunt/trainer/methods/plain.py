from shunt.trainer.methods.base import Method


class Plain(Method):
    """is plain GRPO"""

    title = "plain GRPO"
    heeds_gate = False
