cimport cython


@cython.final
cdef class Claim:
    cdef readonly object wake
    cdef readonly long long size
    cdef readonly bint granted


@cython.final
cdef class Budget:
    cdef readonly long long limit, available
    cdef readonly object line

    cpdef bint affords(self, long long size, Claim claim) except -1
    cpdef spend(self, long long size)
    @cython.locals(claim=Claim)
    cpdef refund(self, long long size)
    cpdef withdraw(self, Claim claim)
