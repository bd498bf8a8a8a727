cimport cython

from storage_local.records.record cimport Record

from .packing cimport pack_batch, pack_field
from .remoting cimport Call, Command, Connection, pack_fields

cdef Py_ssize_t _STORED_OVERHEAD, _MAX_BODY_SIZE, _REQUEST_WEIGHT
cdef dict _STATUSES
cdef bytes _NO_WAIT, _IS_BATCH
cdef object _SEND, _SEND_BATCH, _SEND_OK


@cython.final
cdef class SendContext:
    cdef readonly object settings
    cdef readonly dict request_limits
    cdef bint compresses, one_way, wait_for_store


@cython.final
cdef class Destination:
    cdef SendContext context
    cdef readonly Connection connection
    cdef readonly object queue, partition
    cdef bint is_lost
    cdef bytes _queue_fields, _fields
    cdef int _flags
    cdef long long _born_ms

    cdef bytes fields(self, int flags, long long born_ms)


cdef class SendRequest(Call):
    cdef public Destination to
    cdef public Py_ssize_t count, max_messages
    cdef Py_ssize_t _size
    cdef bint is_half, is_delayed

    @cython.locals(
        context=SendContext, record=Record, bodies=list, properties=list, fields=bytes, body=bytes,
        text=bytes, first=bytes, born_ms=cython.longlong,
    )
    cpdef tuple pack(self, list records, list ids, Py_ssize_t size)
    @cython.locals(limits=dict)
    cdef _keep_what_fits(self, list bodies, list properties, Py_ssize_t size)
    cpdef on_stored(self, status, offset, bytes offset_ids)
    cpdef on_response(self, Command response)
    cdef _malformed(self, what)
    cdef _refused(self, Command response)
    cdef _halve(self, refusal)
    cdef _explain(self, what)


@cython.locals(
    record=Record, index=Py_ssize_t, timestamp_ms=cython.longlong, timestamp=bytes, properties=bytes
)
cpdef list encode_properties(list records, list ids, long long born_ms)
@cython.locals(total=Py_ssize_t, index=Py_ssize_t)
cdef Py_ssize_t _count_fitting(
    list bodies, list properties, Py_ssize_t overhead, Py_ssize_t limit
) except -1
cdef _compressed(bodies, flags, settings)

# cold in Destination: __init__
# cold in SendRequest: on_unconfirmed on_illegal on_error on_lost_queue send_again on_failure
# cold in SendRequest: _malformed _refused _halve _explain
