"""The compiled twin of mutex.py. The GIL guards `_owner`, so a free mutex costs one store."""

cimport cython
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
)

from ..errors import ReentryError

cdef extern from "<pthread.h>":
    unsigned long this_thread "(unsigned long)pthread_self"()


@cython.final
cdef class Mutex:
    def __cinit__(self):
        self._bell = PyThread_allocate_lock()
        if self._bell == NULL:
            raise MemoryError
        PyThread_acquire_lock(self._bell, WAIT_LOCK)

    def __dealloc__(self):
        if self._bell != NULL:
            PyThread_free_lock(self._bell)

    cpdef bint held(self) noexcept:
        return self._owner == this_thread()

    cpdef bint acquire(self) except -1:
        if self._owner:
            self._wait()
        self._owner = this_thread()
        return True

    cpdef void release(self) noexcept:
        self._owner = 0
        if self._waiting and not self._rung:
            self._rung = True
            PyThread_release_lock(self._bell)

    cdef int _wait(self) except -1:
        if self.held():
            raise ReentryError
        self._waiting += 1
        while self._owner:
            with nogil:
                PyThread_acquire_lock(self._bell, WAIT_LOCK)
            self._rung = False
        self._waiting -= 1
        return 0

    def __enter__(self):
        self.acquire()

    def __exit__(self, kind, error, traceback):
        self.release()
