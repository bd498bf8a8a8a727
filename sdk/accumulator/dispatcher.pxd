cimport cython

from .accumulator cimport Accumulator
from .batch cimport ProducerBatch
from .events cimport Delivered
from .queue cimport BatchQueue, Topic

cdef double inf


@cython.final
cdef class Timers:
    cdef list _heap
    cdef long long _serial

    cpdef set(self, BatchQueue batch_queue, double time)
    @cython.locals(time=double, batch_queue=BatchQueue)
    cpdef double earliest(self) except? -1
    @cython.locals(batch_queue=BatchQueue)
    cdef BatchQueue pop_due(self, double now)


@cython.final
cdef class Dispatcher:
    cdef Accumulator _accumulator
    cdef readonly object retries
    cdef object _penalties
    cdef readonly dict avoided
    cdef readonly set stale_topics
    cdef Py_ssize_t _most_shipments
    cdef Timers _timers
    cdef dict _unavailable
    cdef bint _was_short

    @cython.locals(batch_queue=BatchQueue, due=double, until=double, timer=double, short=bint)
    cpdef list drain(self, double now)
    @cython.locals(batch_queue=BatchQueue, batch=ProducerBatch, first_index=Py_ssize_t)
    cpdef delivered(self, Delivered event, double now)
    @cython.locals(retired=list)
    cdef _requeue(self, BatchQueue batch_queue, double now)
    @cython.locals(topic=Topic)
    cdef bint _may_send(self, BatchQueue batch_queue) except -1
    @cython.locals(batch=ProducerBatch, lingered=bint)
    cdef list _take_ready(self, BatchQueue batch_queue, double now, bint short)


@cython.locals(head=ProducerBatch, may_move=bint)
cdef double _next_timer(BatchQueue batch_queue, double now) except? -1
@cython.locals(head=ProducerBatch)
cdef bint _is_stuck(BatchQueue batch_queue, double now) except -1

# cold in Dispatcher: __init__
