cimport cython

from ..routing.murmur2 cimport partition_for_key
from .batch cimport ProducerBatch
from .draft cimport Draft
from .lane cimport Lane


@cython.final
cdef class Topic:
    cdef readonly str name
    cdef readonly tuple queues, healthy
    cdef readonly object parked
    cdef public bint routed
    cdef readonly bint is_guess
    cdef readonly Py_ssize_t generation, first_log
    cdef readonly list retired
    cdef readonly Lane sticky
    cdef object _limits
    cdef list _by_partition
    cdef dict _lanes
    cdef long long _turn, _refuges, _sticky_bytes

    @cython.locals(count=Py_ssize_t, lane=Lane)
    cpdef Lane lane_for(self, Draft draft)
    @cython.locals(lane=Lane)
    cpdef ProducerBatch usual_batch(self, bytes key)
    cpdef mark(self, Draft draft)
    cdef Lane _lane_for_key(self, bytes key)
    cpdef sticky_batch_closed(self, long long size, long long batch_size)
    cdef Lane _unpinned_lane(self, queue)
    cdef tuple _identity(self, queue, pinned)
