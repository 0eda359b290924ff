"""The rule by which a trainer decides whether to take the next round's steps during a round's exchange."""

SMOOTHING = 0.5


class OverlapPolicy:
    """Overlaps when the wait from a trainer's announcement to the commit has lately been a large share of its rounds.

    Steps that are taken before a commit lack the others' latest work, which costs some learning.
    """

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._share: float | None = None
        self._announced: tuple[float, float] | None = None  # when, and how long its steps had taken

    @property
    def pays(self) -> bool:
        return self._threshold < 1 and (self._share or 0.0) >= self._threshold

    def announced(self, now: float, worked_seconds: float) -> None:
        self._announced = now, worked_seconds

    def committed(self, now: float) -> None:
        if self._announced:
            (since, worked), self._announced = self._announced, None
            share = (now - since) / (now - since + worked) if now > since else 0.0
            self._share = share if self._share is None else self._share + SMOOTHING * (share - self._share)
