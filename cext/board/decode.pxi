# MessagePack to values. It trusts nothing: the bytes may come from a file.
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.list cimport PyList_New, PyList_SET_ITEM
from cpython.ref cimport Py_INCREF
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from shoal.board._values import revive_value


cdef extern from "<endian.h>":
    uint64_t be64toh(uint64_t)

cdef enum:
    KNOWN_NAMES = 512

# The dict keys seen lately. The same few come again and again, and so are made and hashed once.
cdef list known_names = [""] * KNOWN_NAMES


cdef struct Cursor:
    const uint8_t *at
    const uint8_t *end
    void *owner  # The object that keeps the bytes valid, or NULL if arrays must be copies.
    bint opaque  # Run no serializer, and build no class of the user's.


cdef inline const uint8_t *take(Cursor *cursor, uint64_t length) except NULL:
    if length > <uint64_t>(cursor.end - cursor.at):
        raise ValueError("the value is cut short")
    cursor.at += length
    return cursor.at - length


cdef inline uint64_t take_number(Cursor *cursor, int width) except? 1:
    cdef const uint8_t *at = take(cursor, width)
    cdef uint64_t number = 0
    cdef int i
    if width == 8:
        memcpy(&number, at, 8)
        return be64toh(number)
    for i in range(width):
        number = number << 8 | at[i]
    return number


cdef inline object take_str(Cursor *cursor, uint64_t length):
    return PyUnicode_DecodeUTF8(<char *>take(cursor, length), length, NULL)


cdef object take_name(Cursor *cursor, int depth):
    if cursor.at == cursor.end or not 0xa0 < cursor.at[0] <= 0xbf:
        return take_value(cursor, depth)
    cdef Py_ssize_t length = take(cursor, 1)[0] & 31, known_length
    cdef const uint8_t *text = take(cursor, length)
    cdef uint32_t place = length + 7 * text[0] + 31 * text[length // 2] + 131 * text[length - 1]
    name = known_names[place % KNOWN_NAMES]
    cdef const char *known = utf8_of(name, &known_length)
    cdef Py_ssize_t same = 0
    while known_length == length > same and <uint8_t>known[same] == text[same]:
        same += 1
    if same != length:
        name = known_names[place % KNOWN_NAMES] = PyUnicode_DecodeUTF8(<char *>text, length, NULL)
    return name


cdef list take_list(Cursor *cursor, uint64_t count, int depth):
    cdef uint64_t i
    if count > 64:  # A count that is a lie must not cost memory, nor expose a half-made list.
        return [take_value(cursor, depth) for i in range(count)]
    items = PyList_New(count)
    for i in range(count):
        item = take_value(cursor, depth)
        Py_INCREF(item)
        PyList_SET_ITEM(items, i, item)
    return items


cdef dict take_dict(Cursor *cursor, uint64_t count, int depth):
    cdef dict mapping = {}
    for _ in range(count):
        key = take_name(cursor, depth)
        mapping[key] = take_value(cursor, depth)
    return mapping


cdef object take_array(Cursor *cursor, list header):
    cdef Shape shape
    load_numpy()
    description, sides, fortran = header
    dtype = dtype_described(description)
    shape.fortran = fortran is True
    cdef Py_ssize_t size = measure_shape(&shape, <list?>sides, dtype)
    take(cursor, take(cursor, 1)[0])
    cdef const uint8_t *data = take(cursor, size)
    if cursor.owner != NULL and <uintptr_t>data % 16 == 0:
        return array_over(data, dtype, &shape, <object>cursor.owner, False)
    copy = PyBytes_FromStringAndSize(<char *>data, size)
    return array_over(<uint8_t *>PyBytes_AS_STRING(copy), dtype, &shape, copy, False)


cdef object take_extension(Cursor *outer, uint64_t length, int depth):
    cdef uint8_t code = take(outer, 1)[0]
    cdef Cursor cursor = outer[0]
    take(outer, length)
    cursor.end = outer.at
    if cursor.at == cursor.end or not (cursor.at[0] >> 4 == 9 or cursor.at[0] in (0xdc, 0xdd)):
        raise ValueError(f"extension {code} holds no list")
    if code == EXT_TUPLE:
        value = tuple(<list>take_value(&cursor, depth))
    elif code == EXT_ARRAY:
        value = take_array(&cursor, take_value(&cursor, depth))
    else:
        value = take_dataclass(&cursor, depth) if code == EXT_CUSTOM and not cursor.opaque else None
        if value is None:
            value = revive_value(code, take_value(&cursor, depth), cursor.opaque)
    if cursor.at != cursor.end:
        raise ValueError(f"extension {code} has bytes left over")
    return value


cdef object take_container(Cursor *cursor, uint8_t tag, int depth):
    if depth >= 2 * DEPTH_MAX:  # An array's header nests below the deepest value.
        raise ValueError("the value is nested too deep")
    if tag <= 0x8f:
        return take_dict(cursor, tag & 15, depth + 1)
    if tag <= 0x9f:
        return take_list(cursor, tag & 15, depth + 1)
    if 0xdc <= tag <= 0xdd:
        return take_list(cursor, take_number(cursor, 2 << (tag & 1)), depth + 1)
    if 0xde <= tag <= 0xdf:
        return take_dict(cursor, take_number(cursor, 2 << (tag & 1)), depth + 1)
    if 0xc7 <= tag <= 0xc9:
        return take_extension(cursor, take_number(cursor, 1 << (tag - 0xc7)), depth)
    if 0xd4 <= tag <= 0xd8:
        return take_extension(cursor, 1 << (tag - 0xd4), depth)
    raise ValueError(f"no value starts with the byte {tag:#x}")


cdef object take_value(Cursor *cursor, int depth):
    cdef uint8_t tag = take(cursor, 1)[0]
    cdef uint64_t number
    cdef double real = 0
    cdef float single = 0
    cdef uint32_t half
    cdef int unused
    if tag == 0xcb:
        number = take_number(cursor, 8)
        memcpy(&real, &number, 8)
        return real
    if tag <= 0x7f or tag >= 0xe0:
        return <signed char>tag
    if 0xa0 <= tag <= 0xbf:
        return take_str(cursor, tag & 31)
    if tag == 0xc0:
        return None
    if tag == 0xc2 or tag == 0xc3:
        return tag == 0xc3
    if 0xd0 <= tag <= 0xd3:
        unused = 64 - (8 << (tag - 0xd0))
        return <int64_t>(take_number(cursor, 1 << (tag - 0xd0)) << unused) >> unused
    if 0xd9 <= tag <= 0xdb:
        return take_str(cursor, take_number(cursor, 1 << (tag - 0xd9)))
    if 0xc4 <= tag <= 0xc6:
        number = take_number(cursor, 1 << (tag - 0xc4))
        return PyBytes_FromStringAndSize(<char *>take(cursor, number), number)
    if 0xcc <= tag <= 0xcf:
        return take_number(cursor, 1 << (tag - 0xcc))
    if tag == 0xca:
        half = take_number(cursor, 4)
        memcpy(&single, &half, 4)
        return single
    return take_container(cursor, tag, depth)


cdef inline object value_in(const uint8_t *data, size_t length, void *owner):
    cdef Cursor cursor = Cursor(data, data + length, owner, False)
    return take_value(&cursor, 0)


cdef object decode_value(bytes data):
    """`decode`, for bytes that are known to be whole."""
    return value_in(<uint8_t *>PyBytes_AS_STRING(data), len(data), <void *>data)


def decode(bytes data not None, *, bint opaque=False):
    """The value that `encode` gave these bytes for. With `opaque`, no serializer is run."""
    cdef const uint8_t *start = data
    cdef Cursor cursor = Cursor(start, start + len(data), <void *>data, opaque)
    try:
        value = take_value(&cursor, 0)
    except (TypeError, AttributeError) as error:
        raise ValueError(f"the value is malformed: {error}") from error
    if cursor.at != cursor.end:
        raise ValueError("the value has bytes left over")
    return value
