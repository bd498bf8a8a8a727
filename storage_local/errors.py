"""Everything the store raises derives from StoreError."""


class StoreError(Exception):
    """The store could not do what was asked."""


class InvalidBatchError(StoreError, ValueError):
    """The bytes are not a sound record batch of format 2."""


class CodecError(StoreError, ValueError):
    """A compression codec is unknown, or its library is not installed."""
