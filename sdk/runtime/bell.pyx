"""The compiled twin of bell.py. Except while hovering, the GIL guards every field."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport (
    NOWAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef extern from "pythread.h" nogil:
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long microseconds, int interruptible)

cdef extern from "<sched.h>" nogil:
    """
    #define read_shared(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define write_shared(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    #if defined(__x86_64__)
    #define relax() __builtin_ia32_pause()
    #else
    #define relax() sched_yield()
    #endif
    """
    int sched_getcpu()
    int sched_yield()
    void relax()
    unsigned long read_shared(unsigned long* place)
    void write_shared(unsigned long* place, unsigned long value)

cdef double LONGEST_HOVER = 200e-6
cdef enum:
    HOVERS_SKIPPED_AFTER_A_MISS = 16

# Counts the times that a waiting thread has let go of the GIL. To take the GIL while the ringer
# still has it would mean sleeping after all, so a hovering thread waits for the next of these.
cdef unsigned long handovers = 1
cdef int core_of_latest_handover = -1
cdef int misses = 0
cdef int hovers_to_skip = 0


@cython.final
cdef class Bell:
    cdef unsigned long _rung_at  # the value of `handovers` then; zero if it has not been rung
    cdef bint _asleep
    cdef PyThread_type_lock _lock

    def __dealloc__(self):
        if self._lock != NULL:
            PyThread_free_lock(self._lock)

    def ring(self):
        if not self._rung_at:
            write_shared(&self._rung_at, read_shared(&handovers))
        if self._asleep:
            self._asleep = False
            PyThread_release_lock(self._lock)

    def wait(self, double seconds):
        if not self._rung_at and seconds > 0:
            if self._lock == NULL:
                self._lock = PyThread_allocate_lock()
                if self._lock == NULL:
                    raise MemoryError
            PyThread_acquire_lock(self._lock, NOWAIT_LOCK)  # also takes back a ring that came late
            self._asleep = True
            with nogil:
                hand_over()
                PyThread_acquire_lock_timed(self._lock, <long long>(seconds * 1e6) + 1, 1)
            self._asleep = False
            PyErr_CheckSignals()
        self._rung_at = 0

    def hover(self):
        global misses, hovers_to_skip
        cdef unsigned long rung_at
        cdef double end
        cdef bint shares_core
        cdef int _, looks = 0
        if self._rung_at:
            return True
        if hovers_to_skip:
            hovers_to_skip -= 1
            return False
        with nogil:
            shares_core = sched_getcpu() == core_of_latest_handover
            hand_over()
            end = now() + LONGEST_HOVER
            while now() < end:
                rung_at = read_shared(&self._rung_at)
                if rung_at and rung_at != read_shared(&handovers):
                    break
                looks += 1
                if shares_core or looks % 64 == 0:  # the other thread may be waiting for this core
                    sched_yield()
                else:
                    for _ in range(8):
                        relax()
        misses = 0 if self._rung_at else misses + 1
        if misses >= 3:  # where it does not pay, it must not burn a core either
            hovers_to_skip = HOVERS_SKIPPED_AFTER_A_MISS
        return self._rung_at != 0


cdef inline void hand_over() noexcept nogil:
    global core_of_latest_handover
    core_of_latest_handover = sched_getcpu()
    write_shared(&handovers, read_shared(&handovers) + 1)


cdef inline double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9
