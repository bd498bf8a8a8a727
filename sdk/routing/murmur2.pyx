"""The compiled twin of murmur2.py."""

cdef enum:
    MULTIPLIER = 0x5BD1E995


cpdef unsigned int murmur2(bytes key) except? 0:
    cdef const unsigned char* at = key
    cdef Py_ssize_t left = len(key)
    cdef unsigned int state = 0x9747B28CU ^ <unsigned int>left
    cdef unsigned int word
    while left >= 4:
        word = (at[0] | at[1] << 8 | at[2] << 16 | <unsigned int>at[3] << 24) * MULTIPLIER
        word = (word ^ word >> 24) * MULTIPLIER
        state = state * MULTIPLIER ^ word
        at += 4
        left -= 4
    if left:
        while left:
            left -= 1
            state ^= at[left] << 8 * left
        state *= MULTIPLIER
    state = (state ^ state >> 13) * MULTIPLIER
    return state ^ state >> 15


cpdef Py_ssize_t partition_for_key(bytes key, unsigned int count) except -1:
    return (murmur2(key) & 0x7FFFFFFF) % count
