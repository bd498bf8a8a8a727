cimport cython

from ...accumulator.batch cimport ProducerBatch
from ...accumulator.events cimport Delivered
from ..loan cimport Loan
from .partition cimport Sendable
from .sender cimport KafkaSender


cdef class EngineAdapter(Loan):
    cdef readonly KafkaSender sender
    cdef object _retries
    cdef list _events, _deferred
    cdef dict _routes

    cpdef bint borrow(self) except -1
    cpdef give_back(self)
    cpdef recall(self)
    cpdef bint await_answers(self, double seconds) except -1
    cpdef collect(self, bint has_waited)
    @cython.locals(first=ProducerBatch)
    cpdef ship(self, shipments)
    @cython.locals(first=ProducerBatch)
    cdef _hand_over(self, shipment)
    cdef _take_events(self)
    cdef _place_again(self, route, old_partition, Sendable batch)


@cython.final
cdef class _EngineBatch:
    cdef readonly ProducerBatch batch
    cdef list _events
    cdef object _retries
    cdef Py_ssize_t _unsettled
    cdef set _on_the_wire

    cpdef on_send(self, Sendable part)
    @cython.locals(batch=ProducerBatch)
    cpdef on_stored(self, Sendable part, partition, offset, appended_ms)
    cdef _settle(self, event)


cdef Sendable _sendable(ProducerBatch batch, list events, retries)

# cold in EngineAdapter: __init__ _routed _place_again
# cold in _EngineBatch: on_attempt_failed on_failed _settle
