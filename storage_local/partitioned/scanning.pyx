"""The compiled twin of scanning.py."""

from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_SET_ITEM
from libc.stdint cimport INT64_MAX, int16_t, int32_t, int64_t, uint32_t, uint64_t

from ..records.builder cimport extend_crc

from .. import framing, layout
from ..records import header as _header

cdef extern from "Python.h":
    """
    /* An instance of a NamedTuple, whose own __new__ is interpreted. The caller fills it. */
    static PyObject *new_tuple(PyObject *kind, Py_ssize_t items) {
        PyObject *made = PyType_GenericAlloc((PyTypeObject *)kind, items);
        if (!made) return NULL;
        PyObject_GC_UnTrack(made);  /* it will hold no cycle, so spare the collector the visit */
    #if PY_VERSION_HEX >= 0x030E0000
        ((PyTupleObject *)made)->ob_hash = -1;
    #endif
        return made;
    }
    """
    object new_tuple(object kind, Py_ssize_t items)

cdef enum:
    HEADER_SIZE = 61
    LENGTH_END = 12
    CRC_COVERS_FROM = 21
    LARGE = 4096  # from here on the crc32c package is worth its call

cdef object BatchHeader = _header.BatchHeader, StoredBatch = layout.StoredBatch
cdef object checksum = _header.checksum
cdef int64_t MAX_BATCH_SIZE = _header.MAX_BATCH_SIZE, MAGIC = _header.MAGIC
cdef int64_t FIRST_EPOCH = framing.EPOCHS[0], LAST_EPOCH = framing.EPOCHS[-1]


def sound_batches(bytes data not None, path, int64_t position, first_offset, gaps_until):
    cdef list batches = []
    if first_offset > INT64_MAX:  # a file's name can say so, but no header can
        return batches
    cdef int64_t offset = first_offset, last_gap = min(gaps_until, INT64_MAX)
    cdef int64_t at = 0, size, base, delta
    cdef uint32_t crc
    cdef const unsigned char *head
    view = memoryview(data)
    while len(data) - at >= HEADER_SIZE:
        head = <const unsigned char *>data + at
        base, size, delta = int64(head), LENGTH_END + int32(head + 8), int32(head + 23)
        if not (
            head[16] == MAGIC
            and HEADER_SIZE <= size <= min(MAX_BATCH_SIZE, len(data) - at)
            and (base == offset or offset < base <= last_gap)
            and FIRST_EPOCH <= int32(head + 12) <= LAST_EPOCH
            and delta >= 0
        ):
            break
        batch = view[at : at + size]
        if size < LARGE:
            crc = extend_crc(0, head + CRC_COVERS_FROM, size - CRC_COVERS_FROM)
        else:
            crc = checksum(batch)
        if crc != <uint32_t>int32(head + 17):
            break
        stored = new_tuple(StoredBatch, 4)
        put(stored, 0, read_header(head))
        put(stored, 1, batch)
        put(stored, 2, path)
        put(stored, 3, position + at)
        batches.append(stored)
        if base >= INT64_MAX - delta:
            break
        offset = base + delta + 1
        at += size
    return batches


cdef inline object read_header(const unsigned char *head):
    header = new_tuple(BatchHeader, 13)
    put(header, 0, int64(head))
    put(header, 1, int32(head + 8))
    put(header, 2, int32(head + 12))
    put(header, 3, head[16])
    put(header, 4, <uint32_t>int32(head + 17))
    put(header, 5, int16(head + 21))
    put(header, 6, int32(head + 23))
    put(header, 7, int64(head + 27))
    put(header, 8, int64(head + 35))
    put(header, 9, int64(head + 43))
    put(header, 10, int16(head + 51))
    put(header, 11, int32(head + 53))
    put(header, 12, int32(head + 57))
    return header


cdef inline void put(items, Py_ssize_t index, item) noexcept:
    Py_INCREF(item)
    PyTuple_SET_ITEM(items, index, item)


cdef inline int64_t int16(const unsigned char *at) noexcept:
    return <int16_t>(at[0] << 8 | at[1])


cdef inline int64_t int32(const unsigned char *at) noexcept:
    return <int32_t>(<uint32_t>at[0] << 24 | <uint32_t>at[1] << 16 | <uint32_t>at[2] << 8 | at[3])


cdef inline int64_t int64(const unsigned char *at) noexcept:
    return <int64_t>(<uint64_t>int32(at) << 32 | <uint32_t>int32(at + 4))
