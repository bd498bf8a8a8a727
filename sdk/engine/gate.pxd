cimport cython

from ..accumulator.accumulator cimport Accumulator
from ..accumulator.batch cimport ProducerBatch
from ..accumulator.budget cimport Budget, Claim
from ..accumulator.draft cimport Draft
from ..accumulator.topic cimport Topic
from ..runtime.clock cimport Clock
from ..delivery cimport Delivery
from ..runtime.mutex cimport Mutex

cdef long long _BYTES_BETWEEN_YIELDS, _MOST_BATCHES
cdef double _OVERDUE


@cython.final
cdef class Gate:
    cdef readonly Accumulator accumulator
    cdef readonly Mutex lock
    cdef object _parking, _wake_sender
    cdef Clock _clock
    cdef public bint accepting
    cdef public double sender_due, sender_wanted_at, most_ahead
    cdef double _yielded_at
    cdef readonly bint ticked
    cdef long long _tick_ms, _filled_since_yield
    cdef public long long filled_since_drain
    cdef public list left_for_sender
    cdef public bint has_shortcut
    cdef Topic _latest_topic

    @cython.locals(topic=Topic, batch=ProducerBatch, timestamp_ms=cython.longlong)
    cpdef Delivery try_shortcut(self, name, value, key)
    @cython.locals(topic=Topic)
    cpdef Delivery try_offer(self, Draft draft)
    @cython.locals(delivery=Delivery)
    cpdef Delivery offer(self, Topic topic, Draft draft, Claim claim)
    cpdef wake_sender(self)
    @cython.locals(batch=ProducerBatch, lent=bint, now=double, filled=cython.longlong)
    cpdef help_sender(self, bint may_wait=*)
    cdef Delivery _place(self, Topic topic, Draft draft, Claim claim)
    cdef bint _should_compress(self, ProducerBatch batch) except -1
    cdef _compress(self, ProducerBatch batch)
