cimport cython

from storage_local.records.builder cimport BatchBuilder

from ..completion cimport Completion
from ..delivery cimport Delivery, new_delivery
from .draft cimport Draft


@cython.final
cdef class ProducerBatch:
    cdef public object lane, queue, failed_on, note
    cdef readonly object slot, codec
    cdef readonly BatchBuilder builder
    cdef readonly Completion completion
    cdef readonly str topic
    cdef readonly bytearray compressed
    cdef public long long cost, serial, attempts
    cdef public double created, ready_at, shipped_at
    cdef public bint pinned, on_the_wire, in_doubt

    @cython.locals(index=Py_ssize_t)
    cpdef Delivery append(self, Draft draft)
    cpdef records(self)
    cpdef compress(self)
    cpdef seal(self, producer_id=*, epoch=*, sequence=*)
