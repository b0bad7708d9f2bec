"""Warnings that are said once, however often their cause comes up."""

import logging
from collections.abc import Iterable


class Notices(set[str]):
    """The topics that have been spoken of."""

    def __init__(self, topics: Iterable[str] = (), is_silent: bool = False) -> None:
        super().__init__(topics)
        self.is_silent = is_silent

    def once(self, message: str, topic: str | None = None) -> None:
        if (topic := topic or message) not in self and not self.is_silent:
            self.add(topic)
            logging.getLogger("shunt").warning("%s", message)
