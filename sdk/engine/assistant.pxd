cimport cython

from ..accumulator.accumulator cimport Accumulator
from ..accumulator.batch cimport ProducerBatch
from ..runtime.clock cimport Clock
from ..runtime.mutex cimport Mutex

cdef long long _BYTES_BETWEEN_YIELDS, _MOST_BATCHES
cdef double _OVERDUE


@cython.final
cdef class Assistant:
    cdef Accumulator _accumulator
    cdef Mutex _lock
    cdef Clock _clock
    cdef object _wake_sender
    cdef public bint ticked
    cdef public double sender_wanted_at
    cdef double _yielded_at, _most_ahead
    cdef long long _filled_since_drain, _filled_since_yield
    cdef list _left_for_sender

    cpdef note_drain(self, double sender_wanted_at)
    @cython.locals(batch=ProducerBatch, lent=bint, now=double, filled=cython.longlong)
    cpdef help(self, bint may_wait)
    cdef bint _should_compress(self, ProducerBatch batch) except -1
    cdef _compress(self, ProducerBatch batch)
