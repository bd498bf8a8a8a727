cdef class Clock:
    cpdef double now(self) except? -1
    cpdef long long wall_ms(self) except? -1
