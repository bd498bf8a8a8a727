cimport cython

from storage_local.records.record cimport Record

from .connection cimport Call, Connection
from .entries cimport encode_properties


@cython.final
cdef class Outbox:
    cdef readonly object settings, ids
    cdef readonly list events
    cdef readonly dict request_limits


@cython.final
cdef class Destination:
    cdef Outbox outbox
    cdef Connection connection
    cdef dict fields
    cdef object queue, partition


@cython.final
@cython.no_gc
cdef class _Progress:
    cdef bytes id_format
    cdef long long first_id
    cdef Py_ssize_t done


cdef class Send(Call):
    cdef object _batch
    cdef Destination _to
    cdef _Progress _progress
    cdef list _records
    cdef Py_ssize_t _count, _size, _most_messages
    cdef bint _half, _delayed

    @cython.locals(bodies=list, properties=list, fields=dict)
    cpdef request(self)
    @cython.locals(
        progress=_Progress, records=list, record=Record, properties=list, bodies=list, first=bytes
    )
    cdef tuple _next_messages(self)
    @cython.locals(to=Destination, progress=_Progress)
    cpdef answered(self, reply)
