cimport cython

from ...runtime.primitives cimport Mutex
from .selector cimport Selector

cdef int _IN, _OUT, _ENDED


@cython.final
cdef class Readiness:
    cdef public bint ended, readable, writable
    cdef int asked

    cdef int missing(self) except -1


@cython.final
cdef class Poller:
    cdef Selector _selector
    cdef readonly dict _watched
    cdef list _timers
    cdef readonly dict unanswered
    cdef Mutex _borrower
    cdef bint _has_edges, _is_asleep
    cdef public bint sends_keep_gil

    @cython.locals(selector=Selector, is_asleep=bint, changes=list)
    cpdef wait(self, timeout)
    @cython.locals(selector=Selector)
    cdef Selector _open_selector(self)
    @cython.locals(readiness=Readiness)
    cdef list _ask(self)
    @cython.locals(is_asleep=bint)
    cpdef bint borrow(self) except -1
    @cython.locals(readiness=Readiness)
    cpdef give_back(self)
    cpdef recall(self)
    cdef bint wait_as_borrower(self, double seconds) except -1
    @cython.locals(readiness=Readiness, events=int, was_woken=bint)
    cdef bint _apply_events(self, list changes) except -1
    @cython.locals(selector=Selector)
    cpdef wake(self)
    cdef _time_to_next_timer(self)

# cold in Poller: __init__ watch forget close
