"""Ask the cluster how many partitions a topic has, without waiting long if it is away."""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from queue import SimpleQueue

from ..kafka.client import Client
from ..kafka.cluster import TopicNews
from ..kafka.failure import Failure
from ..kafka.settings import Settings

_ASK_AGAIN_AFTER = 0.05


class Census:
    """Asks the cluster on other threads, so that the sender goes on writing meanwhile."""

    def __init__(self, settings: Settings, patience: float, on_answer: Callable[[], None]) -> None:
        self._settings = settings
        self._patience = patience
        self._on_answer = on_answer
        self._asking: set[str] = set()
        self._answers: SimpleQueue[tuple[str, int | Failure]] = SimpleQueue()

    def ask(self, topic: str) -> None:
        if topic in self._asking:
            return
        self._asking.add(topic)
        try:
            threading.Thread(
                target=self._run, args=(topic,), name="forebay-census", daemon=True
            ).start()
        except RuntimeError:  # no thread can start while the interpreter exits
            self._run(topic)

    def answers(self) -> list[tuple[str, int | Failure]]:
        answers = [self._answers.get() for _ in range(self._answers.qsize())]
        self._asking.difference_update(topic for topic, _ in answers)
        return answers

    def _run(self, topic: str) -> None:
        answer: int | Failure = Failure("no socket could be opened")
        with suppress(OSError), closing(Client(self._settings)) as client:
            answer = self._count(client, topic)
        self._answers.put((topic, answer))
        self._on_answer()

    def _count(self, client: Client, topic: str) -> int | Failure:
        deadline = time.monotonic() + self._patience
        failure = Failure(f"Kafka did not answer within {self._patience:g} s")
        while (left := deadline - time.monotonic()) > 0:
            client.cluster.find(topic)
            for news in client.poll(left):
                assert isinstance(news, TopicNews)
                if not isinstance(news.result, Failure):
                    return len(news.result)
                failure = news.result
                if failure.code is None or not failure.retriable:
                    return failure
                time.sleep(_ASK_AGAIN_AFTER)  # the topic may be being created
        return failure
