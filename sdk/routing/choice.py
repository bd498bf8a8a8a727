"""One record's call to a selector. It is made outside the lock, and checked."""

from collections.abc import Sequence

from ..config.checks import failed_function, wrong_type
from ..errors import InvalidTypeError, ProducerError
from ..message import Message
from .queue import Queue, Selector


class Choice:
    __slots__ = ("_arg", "_message", "_selector", "pins", "queue")

    def __init__(self, selector: Selector, message: Message, arg: object) -> None:
        self._selector = selector
        self._message = message
        self._arg = arg
        self.pins: bool = getattr(selector, "pins", True)
        #: None until the topic's queues are known.
        self.queue: Queue | None = None

    def make(self, queues: Sequence[Queue], healthy: Sequence[Queue]) -> None:
        try:
            queue = self._selector(queues if self.pins else healthy, self._message, self._arg)
        except ProducerError:
            raise
        except Exception as error:
            if isinstance(self._selector, type):
                name = self._selector.__name__
                raise InvalidTypeError(f"selector is a class: pass {name}(), not {name}") from error
            raise failed_function("selector", error) from error
        if not isinstance(queue, Queue):
            raise wrong_type("the selector's result", "one of its queues", queue)
        self.queue = queue
