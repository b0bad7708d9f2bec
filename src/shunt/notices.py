"""Warnings that are said once, however often their cause comes up."""

import logging


class Notices(set[str]):
    """The topics that have been spoken of."""

    def once(self, message: str, topic: str | None = None) -> None:
        if (topic := topic or message) not in self:
            self.add(topic)
            logging.getLogger("shunt").warning("%s", message)
