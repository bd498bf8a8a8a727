cimport cython

from ..accumulator.batch cimport ProducerBatch


@cython.locals(batch=ProducerBatch, entries=list, sealed=list)
cpdef list seal_all(shipments, journal)
