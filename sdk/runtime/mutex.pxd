cimport cython
from cpython.pythread cimport PyThread_type_lock


@cython.final
cdef class Mutex:
    cdef unsigned long _owner
    cdef int _waiting
    cdef bint _rung
    cdef PyThread_type_lock _bell

    cpdef bint held(self) noexcept
    cpdef bint acquire(self) except -1
    cpdef void release(self) noexcept
    cdef int _wait(self) except -1
