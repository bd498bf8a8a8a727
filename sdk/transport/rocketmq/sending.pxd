cimport cython

from storage_local.records.builder cimport BatchBuilder
from storage_local.records.parsing cimport parse_records

from ...accumulator.batch cimport ProducerBatch
from ...accumulator.events cimport Delivered
from .packing cimport pack_id
from .request cimport Destination, SendContext, SendRequest

cdef Py_ssize_t _MOST_MESSAGES
cdef object _new_ack


@cython.final
cdef class BatchSender:
    cdef SendContext _context
    cdef MessageIds _ids
    cdef list _events
    cdef dict _destinations
    cdef object _name_servers, _version, _connect, _move

    @cython.locals(to=Destination, batch=ProducerBatch, now=cython.double)
    cpdef submit(self, shipments)
    @cython.locals(to=Destination)
    cpdef Destination _destination(self, topic, queue)


@cython.final
cdef class MessageIds:
    cdef double _month_start, _month_end
    cdef bytes _format
    cdef long long _next

    @cython.locals(first=cython.longlong, elapsed_ms=cython.longlong)
    cpdef tuple take(self, Py_ssize_t count, double now)


@cython.final
@cython.no_gc
cdef class _Progress:
    cdef bytes id_format
    cdef long long first_id
    cdef Py_ssize_t done


cdef class BatchSend(SendRequest):
    cdef readonly ProducerBatch batch
    cdef _Progress _progress
    cdef list _records, _held, _events

    @cython.locals(
        batch=ProducerBatch, builder=BatchBuilder, progress=_Progress, records=list, ids=list,
        first_id=cython.longlong, most=Py_ssize_t, index=Py_ssize_t,
    )
    cpdef tuple request(self)
    @cython.locals(builder=BatchBuilder)
    cpdef list records(self)
    @cython.locals(to=Destination, batch=ProducerBatch)
    cpdef on_stored(self, status, offset, bytes offset_ids)
    cdef _ack(self, status, offset, bytes offset_ids)
    cdef _report_held(self)
    cdef _indexes(self)
    cdef _advance(self)
    cdef _finish_part(self, outcome)
    cdef _end_part(self, outcome)
    cdef _fail_request(self, reason, bint uncertain)

# cold in BatchSender: __init__
# cold in BatchSend: on_unconfirmed on_illegal on_error on_lost_queue send_again _report_held
# cold in BatchSend: _fail_request
