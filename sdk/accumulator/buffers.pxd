cimport cython

from storage_local.records.builder cimport BatchBuilder


@cython.final
cdef class HeapSlot:
    cdef readonly BatchBuilder builder
    cdef readonly int mark


@cython.final
cdef class HeapBuffers:
    cdef Py_ssize_t _kept_size, _missed_size, _most_kept_bytes
    cdef list _kept

    cpdef HeapSlot reserve(self, Py_ssize_t capacity, topic, partition, timestamp_ms, int mark=*)
    cpdef release(self, HeapSlot slot)
