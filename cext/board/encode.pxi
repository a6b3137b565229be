# Values to MessagePack. A library packer would turn a bytearray into bytes without a word, and
# would copy an array twice; this one checks exact types, and leaves large payloads where they are.
cimport cython
cimport native as c
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport UINT32_MAX, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

import sys

from shoal.board._values import Extension, reduce_value


cdef extern from "<endian.h>":
    uint64_t htobe64(uint64_t)

cdef extern from "Python.h":
    """
    static inline const char *utf8_of(PyObject *text, Py_ssize_t *length) {
        if (!PyUnicode_IS_COMPACT_ASCII(text))
            return PyUnicode_AsUTF8AndSize(text, length);
        *length = PyUnicode_GET_LENGTH(text);
        return (const char *)PyUnicode_DATA(text);
    }
    """
    # As PyUnicode_AsUTF8AndSize, for what is known to be a str, with no call if it is ASCII.
    const char *utf8_of(object text, Py_ssize_t *length) except NULL
    bint PyUnicode_IS_COMPACT_ASCII(object)

cdef enum:
    DEPTH_MAX = 256
    EXT_TUPLE = 1
    EXT_ARRAY = 2
    EXT_CUSTOM = 5

assert (Extension.TUPLE, Extension.ARRAY, Extension.CUSTOM) == (EXT_TUPLE, EXT_ARRAY, EXT_CUSTOM)


class Encoded(bytes):
    """What `encode` gave for a value. It is written as that value, without encoding it again."""

    __slots__ = ()


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Wire:
    """An encoded value: `data`, with each of `gaps` still to be copied in at its offset."""

    cdef uint8_t *data
    cdef size_t used, room
    cdef list gaps
    cdef size_t gap_bytes
    cdef bint cold  # It is bound for memory that is not in the cache.
    cdef void *lent  # An array whose elements already lie at `lent_at`; NULL once it is written.
    cdef size_t lent_at
    cdef uint8_t[192] first

    def __cinit__(self):
        self.data = self.first
        self.room = sizeof(self.first)

    def __dealloc__(self):
        if self.data != self.first:
            PyMem_Free(self.data)

    cdef inline size_t length(self) noexcept:
        return self.used + self.gap_bytes

    cdef int grow(self, size_t more) except -1:
        cdef size_t room = 2 * (self.used + more)
        cdef void *data = PyMem_Realloc(NULL if self.data == self.first else self.data, room)
        if data == NULL:
            raise MemoryError
        if self.data == self.first:
            memcpy(data, self.first, self.used)
        self.data, self.room = <uint8_t *>data, room
        return 0

    cdef inline uint8_t *extend(self, size_t more) except NULL:
        if self.used + more + 8 > self.room:  # `put` always stores eight bytes.
            self.check_length(more)
            self.grow(more + 8)
        self.used += more
        return self.data + self.used - more

    cdef int check_length(self, size_t more) except -1:
        if self.length() + more > UINT32_MAX:
            raise ValueError("a value can be at most 4 GiB: split it over several keys")
        return 0

    cdef inline int put(self, uint8_t tag, uint64_t number, int width) except -1:
        cdef uint8_t *at = self.extend(1 + width)
        at[0] = tag
        if width:
            number = htobe64(number << (64 - 8 * width))
            memcpy(at + 1, &number, 8)
        return 0

    cdef int leave_gap(self, source, size_t length) except -1:
        self.check_length(length)
        if self.gaps is None:
            self.gaps = []
        self.gaps.append((self.used, source, length))
        self.gap_bytes += length
        return 0

    cdef int put_count(self, uint8_t short_tag, uint8_t tag, size_t count) except -1:
        if count < 16:
            return self.put(short_tag | count, 0, 0)
        return self.put(tag, count, 2) if count <= 0xffff else self.put(tag + 1, count, 4)

    cdef int put_blob(self, uint8_t tag, source, const char *data, size_t length) except -1:
        if tag == 0xd9 and length < 32:
            self.put(0xa0 | length, 0, 0)
        elif length <= 0xff:
            self.put(tag, length, 1)
        elif length <= 0xffff:
            self.put(tag + 1, length, 2)
        else:
            self.put(tag + 2, length, 4)
        if length > c.BUFFER_MAX:
            return self.leave_gap(source, length)
        memcpy(self.extend(length), data, length)
        return 0

    cdef int put_str(self, value) except -1:
        cdef Py_ssize_t length
        cdef const char *text
        cdef uint8_t *at
        if PyUnicode_IS_COMPACT_ASCII(value):
            text = utf8_of(value, &length)
            if length < 32:  # As most keys of dicts are.
                at = self.extend(1 + length)
                at[0] = 0xa0 | length
                memcpy(at + 1, text, length)
                return 0
        try:
            text = PyUnicode_AsUTF8AndSize(value, &length)
        except UnicodeEncodeError:
            raise TypeError("the board cannot hold a str with lone surrogates: use bytes") from None
        return self.put_blob(0xd9, value, text, length)

    cdef inline int put_int(self, int64_t number) except -1:
        if -32 <= number < 128:
            return self.put(<uint8_t>number, 0, 0)
        if -0x8000 <= number < 0x8000:
            return self.put(0xd1, number, 2)
        return self.put(0xd2, number, 4) if number == <int>number else self.put(0xd3, number, 8)

    cdef inline int put_float(self, double number) except -1:
        cdef uint64_t bits = 0
        memcpy(&bits, &number, 8)
        return self.put(0xcb, bits, 8)

    cdef int put_items(self, items, int depth) except -1:
        cdef Py_ssize_t count = len(items), i
        self.put_count(0x90, 0xdc, count)
        for i in range(count):
            with cython.boundscheck(True):  # A serializer may shorten the list.
                item = (<list>items)[i] if type(items) is list else (<tuple>items)[i]
            self.put_item(item, depth)
        return 0

    cdef inline int put_item(self, item, int depth) except -1:
        """`put_value`, with no call for the items that would cost less than one."""
        if item is None:
            return self.put(0xc0, 0, 0)
        if type(item) is float:
            return self.put_float(PyFloat_AS_DOUBLE(item))
        return self.put_value(item, depth)

    cdef int put_dict(self, dict mapping, int depth) except -1:
        self.put_count(0x80, 0xde, len(mapping))
        for key, item in mapping.items():
            if type(key) is str:
                self.put_str(key)
            else:
                self.put_value(key, depth)
            self.put_item(item, depth)
        return 0

    cdef Py_ssize_t open_extension(self, uint8_t code) except -1:
        self.put(0xc9, code, 5)
        return self.used

    cdef void close_extension(self, size_t start, size_t length) noexcept:
        cdef uint64_t number = htobe64(<uint64_t>length << 32)
        memcpy(self.data + start - 5, &number, 4)

    cdef int put_extension(self, uint8_t code, items, int depth) except -1:
        cdef size_t start = self.open_extension(code), before = self.length()
        self.put_items(items, depth)
        self.close_extension(start, self.length() - before)
        return 0

    cdef int put_array_header(self, dtype, Shape *shape, size_t size, size_t at=0) except -1:
        """All of an array but its `size` bytes of elements, which will be aligned after it.

        They will be at the offset `at`, if that is aligned and is not passed by then."""
        cdef size_t start = self.open_extension(EXT_ARRAY), before = self.length()
        cdef int i
        self.put(0x93, 0, 0)
        self.put_value(describe_dtype(dtype), 1)
        self.put_count(0x90, 0xdc, shape.rank)
        for i in range(shape.rank):
            self.put_int(shape.sides[i])
        cdef Py_ssize_t slack = <Py_ssize_t>at - <Py_ssize_t>self.length() - 4
        if slack >= 0 and not shape.fortran:
            self.put(0xc5, slack, 2)
            memset(self.extend(slack), 0, slack)
        else:
            self.put(0xc2 + shape.fortran, 0, 0)
        cdef uint8_t padding = -(self.length() + 1) & (63 if size > c.BUFFER_MAX else 15)
        self.put(padding, 0, 0)
        memset(self.extend(padding), 0, padding)
        self.check_length(size)
        self.close_extension(start, self.length() - before + size)
        return 0

    cdef int put_array(self, value) except -1:
        cdef PyArrayObject *array = <PyArrayObject *>value
        cdef size_t size = PyArray_NBYTES(array)
        cdef Shape shape
        shape.rank, shape.fortran = PyArray_NDIM(array), is_fortran(array)
        if shape.rank:
            memcpy(shape.sides, PyArray_DIMS(array), shape.rank * sizeof(npy_intp))
        cdef size_t at = self.lent_at if <void *>value == self.lent else 0
        self.put_array_header(<object>PyArray_DESCR(array), &shape, size, at)
        if self.length() == at:
            self.lent = NULL
            return self.leave_gap(None, size)
        if size > c.BUFFER_MAX:
            return self.leave_gap(value, size)
        return copy_array(self.extend(size), value, size, False)

    cdef int put_other(self, value, int depth) except -1:
        if type(value) is Encoded:
            memcpy(self.extend(len(value)), PyBytes_AS_STRING(value), len(value))
            return 0
        if type(value) is not ndarray and put_dataclass(self, value, depth):
            return 0
        if ndarray is None and hasattr(value, "dtype") and "numpy" in sys.modules:
            load_numpy()
        if type(value) is ndarray:
            return self.put_array(value)
        code, reduced = reduce_value(value)
        if code is None:
            return self.put_value(reduced, depth)
        return self.put_extension(code, reduced, depth)

    cdef int put_value(self, value, int depth) except -1:
        cdef int overflow = 0
        cdef int64_t number
        if type(value) is float:
            return self.put_float(PyFloat_AS_DOUBLE(value))
        if type(value) is str:
            return self.put_str(value)
        if type(value) is int:
            number = PyLong_AsLongLongAndOverflow(value, &overflow)
            if not overflow:
                return self.put_int(number)
        if value is None:
            return self.put(0xc0, 0, 0)
        if type(value) is bool:
            return self.put(0xc2 + (value is True), 0, 0)
        if type(value) is bytes:
            return self.put_blob(0xc4, value, PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value))
        if depth >= DEPTH_MAX:
            raise TypeError(f"the value holds itself, or is nested more than {DEPTH_MAX} deep")
        if type(value) is dict:
            return self.put_dict(value, depth + 1)
        if type(value) is list:
            return self.put_items(value, depth + 1)
        if type(value) is tuple:
            return self.put_extension(EXT_TUPLE, value, depth + 1)
        return self.put_other(value, depth + 1)

    cdef int copy_to(self, uint8_t *target) except -1:
        cdef size_t done = 0, offset, length
        for offset, source, length in self.gaps or ():
            memcpy(target, self.data + done, offset - done)
            target += offset - done
            if type(source) is bytes:
                copy_bytes(target, PyBytes_AS_STRING(source), length, self.cold)
            elif type(source) is str:
                copy_bytes(target, PyUnicode_AsUTF8AndSize(source, NULL), length, self.cold)
            elif source is not None:
                copy_array(target, source, length, self.cold)
            target += length
            done = offset
        memcpy(target, self.data + done, self.used - done)
        return 0


cdef inline Wire wire_of(value):
    cdef Wire wire = Wire.__new__(Wire)
    wire.put_value(value, 0)
    return wire


cdef bytes encode_value(value):
    cdef Wire wire = wire_of(value)
    encoded = PyBytes_FromStringAndSize(NULL, wire.length())
    wire.copy_to(<uint8_t *>PyBytes_AS_STRING(encoded))
    return encoded


def encode(value):
    """The wire form of a value."""
    return encode_value(value)
