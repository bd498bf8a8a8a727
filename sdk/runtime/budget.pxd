cimport cython


@cython.final
cdef class MemoryWaiter:
    cdef readonly object wake
    cdef readonly long long size
    cdef readonly bint granted, from_callback


@cython.final
cdef class Budget:
    cdef readonly long long limit, available, floor
    cdef long long _held_by_callbacks
    cdef readonly object waiters

    cpdef bint affords(self, long long size, MemoryWaiter waiter) except -1
    cpdef spend(self, long long size)
    @cython.locals(waiter=MemoryWaiter)
    cpdef refund(self, long long size)
    cpdef spend_on_callbacks(self, long long size)
    cpdef withdraw(self, MemoryWaiter waiter)

# cold in Budget: __init__
