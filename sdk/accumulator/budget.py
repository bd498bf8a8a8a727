"""`buffer_memory`, handed out first come, first served. Nothing here blocks."""

from collections import deque

from ..runtime.waiting import Wake


class Claim:
    """One waiting send's place in the line."""

    def __init__(self, wake: Wake) -> None:
        self.wake = wake
        #: Zero while it is not in the line.
        self.size = 0
        #: The bytes are set aside for it, so newcomers need not queue behind a sleeping thread.
        self.granted = False


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.available = limit
        self.line: deque[Claim] = deque()

    def affords(self, size: int, claim: Claim | None) -> bool:
        """Whether `size` bytes may be spent now. If not, `claim` takes or keeps its place."""
        if claim is not None and claim.granted:
            if size <= claim.size:
                return True
            self.withdraw(claim)
        if size <= self.available and not self.line:
            return True
        if claim is not None and not claim.size:
            claim.size = size
            self.line.append(claim)
        return False

    def spend(self, size: int) -> None:
        self.available -= size

    def refund(self, size: int) -> None:
        self.available += size
        while self.line:
            claim = self.line[0]
            if claim.size > self.available:
                break
            self.line.popleft()
            self.available -= claim.size
            claim.granted = True
            claim.wake()

    def withdraw(self, claim: Claim) -> None:
        """The claim's send was admitted, or has given up."""
        set_aside = claim.size if claim.granted else 0
        if claim.size and not claim.granted:
            self.line.remove(claim)
        claim.size = 0
        claim.granted = False
        self.available += set_aside
        self.refund(0)  # even if none was set aside: a smaller claim may now be at the front
