cimport cython

from ..accumulator.accumulator cimport Accumulator
from ..accumulator.batch cimport ProducerBatch
from ..accumulator.dispatcher cimport Dispatcher
from ..runtime.clock cimport Clock
from ..transport.base cimport Delivered
from .gate cimport Gate

cdef double _LONGEST_POLL, _LEAST_LATE
cdef long long _LIGHT_DRAIN


@cython.final
cdef class Turn:
    cdef object _engine, _notice, _transport, _routes
    cdef list _unasked
    cdef Gate _gate
    cdef Dispatcher _dispatcher
    cdef Clock _clock
    cdef double _timeout, _lead, _longest_lead
    cdef int _late_turns
    cdef bint _on_real_time
    cdef readonly list wanting_quiet

    @cython.locals(
        gate=Gate, dispatcher=Dispatcher, accumulator=Accumulator, now=double, due=double,
        wanting_quiet=Py_ssize_t, is_light=bint,
    )
    cpdef take(self, events)
    @cython.locals(now=double, lead=double, timeout=double, wanted_at=double)
    cdef _poll(self, double due, double began)
    @cython.locals(is_late=bint, turns=int)
    cdef _note_lateness(self, double lateness)
    cdef _routes_to_ask(self, double now)


@cython.locals(batch=ProducerBatch, size=cython.longlong)
cdef bint _is_light(list shipments) except -1
