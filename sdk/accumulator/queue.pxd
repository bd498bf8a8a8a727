cimport cython

from ..runtime.completion cimport Completion
from ..routing.murmur2 cimport partition_for_key
from .batch cimport PreparedRecord, ProducerBatch


@cython.final
cdef class BatchSizer:
    cdef readonly Py_ssize_t size
    cdef Py_ssize_t _first, _largest
    cdef Completion _last_full

    cdef filled(self, Completion completion)
    cdef left_early(self, Py_ssize_t used)


@cython.locals(size=cython.longlong)
cpdef long long fair_share(long long memory, long long queues) except -1


@cython.final
cdef class BatchQueue:
    cdef readonly object topic, waiting, in_flight
    cdef public object queue, last_error
    cdef readonly bint pinned
    cdef readonly Py_ssize_t window, generation, log
    cdef readonly BatchSizer sizer
    cdef public ProducerBatch open
    cdef readonly list returned
    cdef public double timer, heap_time
    cdef public bint is_changed

    cpdef bint is_empty(self) except -1
    cpdef Py_ssize_t backlog(self) except -1
    cpdef bint has_room(self) except -1
    cdef rejoin(self)
    cpdef list unfinished(self)


@cython.final
cdef class BrokerPace:
    cdef readonly set brokers
    cdef long long _turn, _latest_wait
    cdef dict _watched

    cdef turn_ended(self, str broker, Completion last_batch)
    @cython.locals(turn=cython.longlong, wait=cython.longlong, completion=Completion, slow=set)
    cdef set slow_brokers(self)


@cython.final
cdef class Topic:
    cdef readonly str name
    cdef readonly tuple queues, healthy
    cdef readonly object unrouted
    cdef public bint routed
    cdef readonly bint is_guess
    cdef readonly Py_ssize_t generation, first_log, queue_count
    cdef readonly list retired
    cdef readonly BatchQueue sticky
    cdef object _limits, _new_sizer
    cdef BatchSizer _sticky_sizer
    cdef bint _spreads_by_backlog
    cdef BrokerPace _pace
    cdef list _by_partition
    cdef dict _batch_queues
    cdef long long _turn, _moves, _sticky_bytes

    @cython.locals(count=Py_ssize_t, batch_queue=BatchQueue)
    cpdef BatchQueue batch_queue_for(self, PreparedRecord record)
    @cython.locals(batch_queue=BatchQueue)
    cdef ProducerBatch usual_batch(self, bytes key)
    cpdef mark(self, PreparedRecord record)
    cdef BatchQueue _for_key(self, bytes key)
    @cython.locals(batch_queue=BatchQueue)
    cpdef sticky_batch_closed(self, long long size)
    cdef BatchSizer sizer_for(self, BatchQueue batch_queue)
    @cython.locals(best=BatchQueue, batch_queue=BatchQueue, first=cython.longlong, turn=cython.longlong, slow=set)
    cdef BatchQueue _next_sticky(self)
    cdef BatchQueue _unpinned(self, queue)
    cdef tuple _identity(self, queue, pinned)
    cdef _retire_batch_queues(self)
    cdef _set_batch_queue(self, queue, bint pinned)
    cdef _find_healthy(self, queues, avoided)


cdef _available_outside(queues, brokers)

# cold in BatchQueue: __init__ merge take_created_by oldest
# cold in Topic: __init__ set_route avoid forget has_other_broker away_from beside
# cold in Topic: _retire_batch_queues _set_batch_queue _find_healthy
# cold: _available_outside
