# cython: cdivision=True
"""The compiled twin of clock.py. The GIL guards the lease."""

from libc.math cimport INFINITY
from posix.time cimport CLOCK_MONOTONIC, CLOCK_REALTIME, clock_gettime, timespec

cdef double paused = 0, lease_ends = INFINITY, lease_seconds = INFINITY
cdef object wake_at_reading = None


cdef class Clock:
    cpdef double now(self) except? -1:
        cdef double now = read()
        return min(now, lease_ends) - paused

    cpdef long long wall_ms(self) except? -1:
        cdef timespec time
        clock_gettime(CLOCK_REALTIME, &time)
        return <long long>time.tv_sec * 1000 + time.tv_nsec // 1000000


def paused_seconds():
    cdef double now = read()
    return paused + max(now - lease_ends, 0.0)


def renew(double seconds, wake=None):
    global paused, lease_ends, lease_seconds, wake_at_reading
    cdef double now = monotonic()
    paused += max(now - lease_ends, 0.0)
    lease_ends = now + seconds if wake is None else INFINITY
    lease_seconds, wake_at_reading = seconds, wake


cdef inline double read() except? -1:
    global lease_ends, wake_at_reading
    cdef double now = monotonic()
    if wake_at_reading is not None:
        wake, wake_at_reading = wake_at_reading, None
        lease_ends = now + lease_seconds
        wake()
    return now


cdef inline double monotonic() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9
