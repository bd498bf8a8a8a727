from ..accumulator.draft cimport Draft
from ..delivery cimport Delivery
from .drafter cimport Drafter
from ..engine.gate cimport Gate


cdef class Intake:
    cdef readonly Drafter _drafter
    cdef Gate _gate
