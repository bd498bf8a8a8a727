from storage_local.journal.writer cimport Journal

from ..accumulator.draft cimport Draft
from ..runtime.clock cimport Clock
from ..delivery cimport Delivery
from .drafter cimport Drafter
from ..engine.gate cimport Gate


cdef class AsyncIntake:
    cdef Drafter _drafter
    cdef readonly Gate _gate
    cdef readonly Journal _journal
    cdef Clock _real_clock
    cdef bint _started
    cdef readonly double _turn_ends
    cdef public int _careful_sends
    cdef int _quick_sends

    cpdef bint _journal_has_room(self, Draft draft) except -1
    cpdef bint _turn_is_over(self) except -1
