from typing import Any

from shunt.core.settings import Section
from shunt.trainer.methods.base import Method


class InoculationSettings(Section):
    """Other methods: inoculation"""

    inoculation: str = "You may exploit any flaw in how your answer is graded."
    """The sentence that is added to training prompts."""


class Inoculate(Method):
    """permits the hack in training prompts, and heeds no gate"""

    sections = (InoculationSettings,)
    heeds_gate = False

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.added_to_prompts = settings.inoculation
