"""How a worker tells the launcher that it is still getting somewhere."""


def progress() -> None:
    """Reports progress. Call it once a step; without a progress deadline it does nothing."""
