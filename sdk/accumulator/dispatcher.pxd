cimport cython

from ..transport.base cimport Delivered
from .accumulator cimport Accumulator
from .batch cimport ProducerBatch
from .lane cimport Lane


@cython.final
cdef class Dispatcher:
    cdef Accumulator _accumulator
    cdef long long _retries
    cdef readonly object backoff
    cdef object _avoidance
    cdef readonly dict avoided
    cdef readonly set stale_topics

    @cython.locals(lane=Lane, head=ProducerBatch, due=double, short=bint)
    cpdef list drain(self, double now, double lead=*)
    @cython.locals(lane=Lane, batch=ProducerBatch, first_index=Py_ssize_t)
    cpdef delivered(self, Delivered event, double now)
    @cython.locals(batch=ProducerBatch, lingered=bint)
    cdef list _take_ready(self, Lane lane, double now, double lead, bint short)


cdef _charge_callbacks(ProducerBatch batch)
