# cython: cdivision=True
"""The compiled twin of clock.py."""

from posix.time cimport CLOCK_MONOTONIC, CLOCK_REALTIME, clock_gettime, timespec


cdef class Clock:
    cpdef double now(self) except? -1:
        cdef timespec time
        clock_gettime(CLOCK_MONOTONIC, &time)
        return time.tv_sec + time.tv_nsec * 1e-9

    cpdef long long wall_ms(self) except? -1:
        cdef timespec time
        clock_gettime(CLOCK_REALTIME, &time)
        return <long long>time.tv_sec * 1000 + time.tv_nsec // 1000000
