cimport cython

from ..accumulator.events cimport Delivered
from ..runtime.completion cimport Completion
from ..runtime.callbacks cimport CallbackThread
from ..runtime.primitives cimport Clock, Mutex, has_stack_room
from ..transport.loan cimport Loan
from .engine cimport Engine

cdef double _LONGEST_POLL, _LONGEST_LOAN, _LEAST_GAP
cdef dict _modules


@cython.final
cdef class Sender:
    cdef Engine _engine
    cdef Clock _clock
    cdef CallbackThread _callbacks
    cdef Loan _loan
    cdef object _transport, _callers_error
    cdef double _last_retry, _next_warning, _next_turn, _next_yield, _callers_share
    cdef bint _has_shipped, _has_run

    @cython.locals(engine=Engine, due=double, idle_waiters=Py_ssize_t)
    cdef run_once(self, events)
    cdef _notice(self, event)
    @cython.locals(now=double)
    cpdef _help_after_send(self)
    @cython.locals(left=double, end=double)
    cpdef _help_while_waiting(self, Completion completion, double timeout)
    @cython.locals(engine=Engine, loan=Loan)
    cdef bint _borrow_turn(self, double seconds) except -1
    @cython.locals(now=double)
    cpdef _yield_to_sender(self)
    @cython.locals(now=double)
    cdef _give_way(self, double began)
    cdef _warn_of_retry(self, reason)


cdef bint _has_greenlets() except -1
@cython.locals(lock=Mutex)
cpdef _spin(Completion completion, double timeout)
cdef _has_gil()

# cold in Sender: __init__ _notice _warn_of_retry
# cold: _has_gil
