cimport cython

from storage_local.journal.writer cimport Journal, JournalSlot

from ..accumulator.batch cimport ProducerBatch
from ..accumulator.events cimport Delivered


@cython.locals(batch=ProducerBatch, slot=JournalSlot, mark=int)
cdef list _seal(batches, Journal journal)
cdef _failed(batches, error)

# cold in AppendingTransport: __init__
# cold: _failed
