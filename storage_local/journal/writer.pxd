cimport cython

from ..records.builder cimport BatchBuilder, view_of
from .labels cimport free_slot, label_slot

cdef class Journal


@cython.final
cdef class JournalSlot:
    cdef readonly BatchBuilder builder
    cdef readonly int mark
    cdef Journal _journal
    cdef object _start, _size, _view, _progress, _room
    cdef long long _sequence
    cdef bint _in_use

    @cython.locals(journal=Journal, codec_and_mark=int)
    cdef _occupy(self, Py_ssize_t capacity, str topic, partition, timestamp_ms)
    cdef _vacate(self)
    cpdef tuple stamp(self)


@cython.final
cdef class Journal:
    cdef object _file, _view, _resizing, _wrap_error
    cdef long long _id, _sequence, _limit, _mapped, _lent, _in_use
    cdef int _codec_id
    cdef double _trusted_until
    cdef list _gaps
    cdef dict _free
    cdef bint _has_disowned, _is_unmapped, _closed

    @cython.locals(slot=JournalSlot, free=list, size=Py_ssize_t, now=double)
    cpdef JournalSlot reserve(
        self, Py_ssize_t capacity, str topic, partition, timestamp_ms, int mark=*
    )
    cpdef bint has_room(self, Py_ssize_t capacity) except -1
    @cython.locals(gaps=list, start=Py_ssize_t)
    cdef Py_ssize_t _size_for(self, Py_ssize_t capacity) except -1
    @cython.locals(free=list)
    cpdef release(self, JournalSlot slot)
    @cython.locals(number=Py_ssize_t, start=Py_ssize_t, end=Py_ssize_t)
    cdef JournalSlot _new_slot(self, Py_ssize_t size)
    @cython.locals(number=Py_ssize_t, start=Py_ssize_t, end=Py_ssize_t)
    cdef Py_ssize_t _find_gap(self, Py_ssize_t size, Py_ssize_t before) except -2
    @cython.locals(slot=JournalSlot, start=Py_ssize_t, end=Py_ssize_t)
    cdef _join_gaps(self)
    cdef _leave_file(self)
    cdef _grow(self, Py_ssize_t least)
    @cython.locals(size=Py_ssize_t)
    cdef _set_view(self, view)
    cpdef sync_disowned(self)


@cython.locals(step=Py_ssize_t)
cdef Py_ssize_t _round_up(Py_ssize_t capacity) except -1

# cold in Journal: __init__ make_room close abandon _leave_file _set_view _grow
