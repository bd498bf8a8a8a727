cimport cython

from ..accumulator.accumulator cimport Accumulator
from ..accumulator.dispatcher cimport Dispatcher
from ..runtime.clock cimport Clock
from ..transport.base cimport Delivered
from .gate cimport Gate

cdef double _LONGEST_POLL


@cython.final
cdef class Turn:
    cdef object _engine, _notice, _transport, _routes
    cdef Gate _gate
    cdef Dispatcher _dispatcher
    cdef Clock _clock
    cdef double _timeout, _lead, _longest_lead
    cdef bint _on_real_time
    cdef readonly list wanting_quiet

    @cython.locals(
        gate=Gate, dispatcher=Dispatcher, accumulator=Accumulator, now=double, due=double,
        wanting_quiet=Py_ssize_t,
    )
    cpdef take(self, events)
    @cython.locals(now=double, lead=double, timeout=double, late=double)
    cdef _poll(self, double began, double due)
    cdef _routes_to_ask(self, double now)
