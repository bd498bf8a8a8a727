cimport cython

@cython.final
cdef class WriterLock:
    cdef object _fs, _on_change, _file_id
    cdef str _path
    cdef bytes _name, _stamp, _token, _found
    cdef set _announced
    cdef readonly object threads
    cdef int _depth
    cdef readonly int _fd
    cdef bint _reopen
    cdef double _trusted_until

    @cython.locals(now=double)
    cdef _lock_file(self)
    cdef _open_and_lock(self)
    cdef _take_over(self, found)
    cdef _write_stamp(self, stamp)
    cdef _empty_file(self, error)
    cdef _close_file(self)

# cold in WriterLock: __init__ announce_change close abandon _empty_file _close_file
