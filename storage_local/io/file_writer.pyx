"""The compiled twin of file_writer.py, which documents everything here."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_SetFromErrno
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.errno cimport EAGAIN, EINTR, ENOENT, ESTALE, errno
from libc.stdio cimport SEEK_END
from libc.string cimport strlen
from posix.fcntl cimport O_CLOEXEC, O_CREAT, O_NONBLOCK, O_RDONLY, O_WRONLY
from posix.fcntl cimport open as open_file
from posix.stat cimport stat, struct_stat
from posix.types cimport off_t
from posix.uio cimport iovec
from posix.unistd cimport close, lseek, pread, pwrite

from . cimport worker

import os
from collections.abc import Sequence

cdef extern from "<fcntl.h>":
    enum: O_NOFOLLOW

cdef extern from "<sys/file.h>" nogil:
    enum: LOCK_EX, LOCK_NB, LOCK_UN
    int flock(int fd, int operation)

cdef extern from * nogil:
    """
    #include <errno.h>
    #include <fcntl.h>
    #include <sys/stat.h>
    #include <sys/uio.h>
    #include <unistd.h>

    #if defined(__linux__) && !defined(FOREBAY_PORTABLE)
    #define HAS_LINUX_CALLS 1
    #define write_vectors pwritev
    #define sync_data fdatasync
    #else
    #define HAS_LINUX_CALLS 0
    #define write_vectors(fd, vectors, count, position) \\
        (lseek(fd, position, SEEK_SET) < 0 ? -1 : writev(fd, vectors, count))
    #define sync_data fsync
    #endif

    #if HAS_LINUX_CALLS && defined(RWF_NOWAIT)
    #define read_cached(fd, vector, position) preadv2(fd, vector, 1, position, RWF_NOWAIT)
    #else
    #define read_cached(fd, vector, position) (errno = EAGAIN, -1)
    #endif

    static off_t size_unless_deleted(int fd) {
    #if HAS_LINUX_CALLS && defined(STATX_INO)
        /* Not stat(): asking for a file's times makes Linux log the next write's time precisely. */
        struct statx found;
        unsigned wanted = STATX_NLINK | STATX_SIZE;
        if (statx(fd, "", AT_EMPTY_PATH, wanted, &found)) return -1;
        return (found.stx_mask & wanted) == wanted && found.stx_nlink ? (off_t)found.stx_size : -1;
    #else
        struct stat found;
        return !fstat(fd, &found) && found.st_nlink ? found.st_size : -1;
    #endif
    }

    /* As syncing.py, which says why. */
    static int sync_strongly(int fd) {
    #ifdef F_FULLFSYNC
        if (fcntl(fd, F_FULLFSYNC) != -1) return 0;
        if (errno != ENOTSUP && errno != EINVAL && errno != ENOTTY) return -1;
    #endif
        return sync_data(fd);
    }
    """
    ssize_t write_vectors(int fd, iovec *vectors, int count, off_t position)
    ssize_t read_cached(int fd, iovec *vector, off_t position)
    off_t size_unless_deleted(int fd)
    int sync_strongly(int fd)

cdef extern from "Python.h":
    bytes PyUnicode_EncodeFSDefault(object text)

cdef enum:
    _OPENING = 0
    _WRITING = 1
    _SYNCING = 2
    _IOV_MAX = 1024
    _WRITES_PER_OPENING = 32
    _SMALL_WRITE_BYTES = 512 << 10
    _COST_OF_A_FILE = 8 << 10  # opening one takes as long as writing this much

Write = tuple[str, int, Sequence, bool, bool]
Failure = tuple[int, int]

OPENING, WRITING, SYNCING = _OPENING, _WRITING, _SYNCING

cdef struct Job:
    const char *path
    off_t position
    iovec *vectors
    Py_ssize_t count
    bint at_end
    bint sync
    int stage
    int error

cdef struct OpenFile:
    int fd
    int writes_left

cdef struct WriteGroup:
    Job *jobs
    Py_ssize_t count
    OpenFile *kept
    bint may_keep

cdef OpenFile _NO_FILE
_NO_FILE.fd = -1


cdef bytes encode_path(path):
    if "\0" in path:
        raise ValueError("embedded null byte")
    return PyUnicode_EncodeFSDefault(path)


cdef class FileWriter:
    cdef public bint keeps_gil
    cdef bint _keeping
    cdef OpenFile _kept  # a write takes it out, so that no other thread closes it meanwhile
    cdef object _kept_path

    def __cinit__(self):
        self._kept = _NO_FILE

    def __dealloc__(self):
        _close_kept(&self._kept)

    def keep_log_open(self, bint keeping):
        cdef OpenFile kept = _NO_FILE
        with cython.critical_section(self):
            self._keeping = keeping
            if not keeping:
                kept, self._kept = self._kept, _NO_FILE
        _close_without_gil(&kept)

    def write_files(self, writes):
        cdef OpenFile kept
        path = writes[0][0] if self._keeping and len(writes) == 1 else None
        with cython.critical_section(self):
            kept, kept_path = self._kept, self._kept_path
            self._kept = _NO_FILE
        if path != kept_path:
            kept.writes_left = 0
        try:
            return _write_files(writes, &kept, path is not None, self.keeps_gil)
        finally:
            with cython.critical_section(self):
                if self._keeping and self._kept.fd < 0:
                    self._kept, self._kept_path = kept, path
                    kept = _NO_FILE
            _close_without_gil(&kept)


cdef void _close_without_gil(OpenFile *kept) noexcept:
    """Close the kept file. The last close of a deleted segment waits while its blocks are freed."""
    if kept.fd >= 0:
        with nogil:
            _close_kept(kept)


cdef list _write_files(writes, OpenFile *kept, bint may_keep, bint keeps_gil):
    cdef Py_ssize_t count = len(writes), room = 0, held = 0, i
    for write in writes:
        room += len(write[2])
    cdef Job *jobs = <Job *>PyMem_Calloc(count, sizeof(Job))
    cdef Py_buffer *views = <Py_buffer *>PyMem_Calloc(room, sizeof(Py_buffer))
    cdef iovec *vectors = <iovec *>PyMem_Calloc(room, sizeof(iovec))
    cdef Job *job
    cdef WriteGroup group
    cdef list paths = []  # keeps alive what the jobs point to
    cdef bytes encoded
    try:
        if not (jobs and views and vectors):
            raise MemoryError
        for i in range(count):
            job = jobs + i
            path, job.position, buffers, job.at_end, job.sync = writes[i]
            encoded = encode_path(path)
            paths.append(encoded)
            job.path = encoded
            job.vectors = vectors + held
            for buffer in buffers:
                if held == room:
                    raise ValueError("the buffers changed during the write")
                PyObject_GetBuffer(buffer, views + held, PyBUF_SIMPLE)
                vectors[held].iov_base = views[held].buf
                vectors[held].iov_len = views[held].len
                held += 1
                job.count += 1
        group = WriteGroup(jobs, count, kept, may_keep)
        if keeps_gil and _is_small(&group):
            _write_on_worker(&group)
        else:
            with nogil:
                _write_group(&group)
        return [(jobs[i].stage, jobs[i].error) if jobs[i].error else None for i in range(count)]
    finally:
        for i in range(held):
            PyBuffer_Release(views + i)
        PyMem_Free(jobs)
        PyMem_Free(views)
        PyMem_Free(vectors)


cdef bint _is_small(WriteGroup *group) noexcept:
    cdef size_t cost = 0
    cdef Py_ssize_t i, j
    for i in range(group.count):
        if group.jobs[i].sync:
            return False
        cost += _COST_OF_A_FILE
        for j in range(group.jobs[i].count):
            cost += group.jobs[i].vectors[j].iov_len
    return cost <= _SMALL_WRITE_BYTES


cdef void _write_on_worker(WriteGroup *group) noexcept:
    cdef worker.Job job = worker.Job(_write_group, group, True, 0, NULL)
    worker.start(&job)
    if not worker.wait_briefly(&job):
        with nogil:
            worker.finish(&job)


cdef void _write_group(void *argument) noexcept nogil:
    cdef WriteGroup *group = <WriteGroup *>argument
    cdef Py_ssize_t i
    if group.may_keep and group.jobs.at_end:
        group.jobs.error = _write_kept_file(group.jobs, group.kept)
    else:
        _close_kept(group.kept)
        for i in range(group.count):
            group.jobs[i].error = _write_file(group.jobs + i)


cdef int _write_file(Job *job) noexcept nogil:
    cdef int fd = _open_for(job)
    if fd < 0:
        return -fd
    cdef int error = _write_open_file(fd, job)
    if close(fd) and not error:
        return errno
    return error


cdef int _write_kept_file(Job *job, OpenFile *kept) noexcept nogil:
    cdef int fd, error
    if kept.fd >= 0 and kept.writes_left and size_unless_deleted(kept.fd) == job.position:
        kept.writes_left -= 1
    else:
        _close_kept(kept)
        fd = _open_for(job)
        if fd < 0:
            return -fd
        kept[0] = OpenFile(fd, _WRITES_PER_OPENING - 1)
    error = _write_open_file(kept.fd, job)
    if error:
        _close_kept(kept)
    return error


cdef void _close_kept(OpenFile *kept) noexcept nogil:
    if kept.fd >= 0:
        close(kept.fd)
        kept.fd = -1


cdef int _open_for(Job *job) noexcept nogil:
    """Open a job's file. Return the descriptor, or minus errno."""
    job.stage = _OPENING
    cdef int fd = open_file(job.path, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)
    if fd < 0:
        return -errno
    if job.at_end and lseek(fd, 0, SEEK_END) != job.position:
        close(fd)
        return -ESTALE
    return fd


cdef int _write_open_file(int fd, Job *job) noexcept nogil:
    cdef iovec *vector = job.vectors
    cdef iovec *end = vector + job.count
    cdef ssize_t written
    job.stage = _WRITING
    while vector < end:
        written = write_vectors(fd, vector, min(end - vector, <Py_ssize_t>_IOV_MAX), job.position)
        if written < 0:
            if errno == EINTR:
                continue
            return errno
        job.position += written
        while vector < end and <size_t>written >= vector.iov_len:
            written -= vector.iov_len
            vector += 1
        if written:  # a short write; the next one finishes it or says why not
            vector.iov_base = <char *>vector.iov_base + written
            vector.iov_len -= written
    if job.sync:
        job.stage = _SYNCING
        while sync_strongly(fd):
            if errno != EINTR:
                return errno
    return 0


def file_size(path):
    cdef struct_stat status
    cdef bytes name = encode_path(path)
    if not stat(name, &status):
        return status.st_size
    if errno == ENOENT:
        return None
    raise _os_error(errno, path)


def file_id(path):
    cdef struct_stat status
    cdef bytes name = encode_path(path)
    return None if stat(name, &status) else (status.st_dev, status.st_ino)


def read_file(path, off_t position, Py_ssize_t size, bint recent=False):
    cdef bytes name = encode_path(path)
    cdef const char *c_name = name
    cdef bytes data = PyBytes_FromStringAndSize(NULL, size)
    cdef iovec vector = iovec(<char *>data, size)
    if recent and _read_file(c_name, &vector, position, True) == size:
        return data
    with nogil:
        size = _read_file(c_name, &vector, position, False)
    if size < 0:
        raise _os_error(-size, path)
    return data[:size]


cdef ssize_t _read_file(
    const char *path, iovec *vector, off_t position, bint cached_only
) noexcept nogil:
    """Return the number of bytes read, or minus errno."""
    cdef ssize_t size
    cdef int fd = open_file(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC)
    if fd < 0:
        return -errno
    while True:
        if cached_only:
            size = read_cached(fd, vector, position)
        else:
            size = pread(fd, vector.iov_base, vector.iov_len, position)
        if size >= 0 or errno != EINTR:
            break
    if size < 0:
        size = -errno
    close(fd)
    return size


cdef object _os_error(int number, path):
    return OSError(number, os.strerror(number), path)


def try_lock(int fd):
    if not flock(fd, LOCK_EX | LOCK_NB):
        return True
    if errno != EAGAIN:
        PyErr_SetFromErrno(OSError)
    return False


def read_lock(int fd, off_t position, Py_ssize_t size):
    cdef bytes data = PyBytes_FromStringAndSize(NULL, size)
    cdef ssize_t found = pread(fd, <char *>data, size, position)
    if found < 0:
        PyErr_SetFromErrno(OSError)
    return data if found == size else data[:found]


def write_cached(int fd, off_t position, data):
    cdef Py_buffer view
    cdef ssize_t written, done = 0
    PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
    try:
        while done < view.len:
            written = pwrite(fd, <char *>view.buf + done, view.len - done, position + done)
            if written >= 0:
                done += written
            elif errno != EINTR:
                PyErr_SetFromErrno(OSError)
    finally:
        PyBuffer_Release(&view)


def unlock(int fd):
    if flock(fd, LOCK_UN):
        PyErr_SetFromErrno(OSError)


def create_files(paths):
    cdef bytes names = b"".join([encode_path(path) + b"\0" for path in paths])
    cdef const char *name = names
    cdef Py_ssize_t count = len(paths), made = 0
    cdef int fd, error = 0
    with nogil:
        while made < count:
            fd = open_file(name, O_WRONLY | O_CREAT | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0o666)
            if fd < 0:
                error = errno
                break
            close(fd)
            name += strlen(name) + 1
            made += 1
    if error:
        raise _os_error(error, paths[made])
