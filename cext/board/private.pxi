# Arrays that can be written to without changing the board, for libraries that ignore "read-only".
#
# Each gets a private mapping of its pages, which the kernel copies one by one as they are written.
# The rest still show the block, which cannot change while the array that it came from pins it.
cimport cython
cimport native as c
from libc.stdint cimport uint8_t, uint64_t
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open as open_file
from posix.mman cimport MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap
from posix.unistd cimport _SC_PAGESIZE, close as close_file, pread, sysconf


cdef enum:
    PAGES_AT_ONCE = 512


@cython.final
@cython.no_gc
cdef class PrivateMapping:
    cdef void *start
    cdef size_t offset, length

    def __dealloc__(self):
        if self.length:
            munmap(self.start, self.length)

    cdef bint is_unwritten(self) noexcept:
        """Whether every page still shows the board. False if the kernel does not say so."""
        cdef uint64_t[PAGES_AT_ONCE] pages
        cdef size_t page = sysconf(_SC_PAGESIZE), at = <size_t>self.start // page, count, i
        cdef size_t end = at + (self.length + page - 1) // page
        cdef bint has_shared = False, has_copy = False
        cdef int pagemap = open_file(b"/proc/self/pagemap", O_RDONLY | O_CLOEXEC)
        if pagemap < 0:
            return False
        while at < end and not has_copy:
            count = min(end - at, <size_t>PAGES_AT_ONCE)
            if pread(pagemap, pages, count * 8, at * 8) != <ssize_t>(count * 8):
                break
            for i in range(count):  # The top bits are: present, swapped, of a file.
                if pages[i] >> 61 == 0b101:
                    has_shared = True
                elif pages[i] >> 61:
                    has_copy = True
            at += count
        close_file(pagemap)
        return at == end and has_shared and not has_copy


@cython.final
@cython.no_gc
cdef class PrivatePages:
    cdef Pin pin
    cdef PrivateMapping mapping
    cdef object spares

    def __dealloc__(self):
        if self.spares is not None and self.mapping.is_unwritten():
            self.spares.append(self.mapping)


cdef PrivateMapping map_privately(int fd, size_t offset, size_t length, spares):
    """None if the process has as many mappings as it may."""
    cdef PrivateMapping mapping
    for _ in range(len(spares) if spares else 0):
        mapping = spares.popleft()
        if mapping.offset == offset and mapping.length == length:
            return mapping
        spares.append(mapping)
    mapping = PrivateMapping.__new__(PrivateMapping)
    mapping.start = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, offset)
    if mapping.start == MAP_FAILED:
        return None
    mapping.offset, mapping.length = offset, length
    return mapping


def copy_on_write(value, spares=None):
    """A writable array with the same elements. It is a plain copy unless it is a large view.

    `spares` is a bounded deque, for one board and one calling thread. It keeps mappings that were
    never written to, so that the next value in the same place costs no page faults.
    """
    load_numpy()
    owner = value
    while isinstance(owner, ndarray):
        owner = owner.base
    if type(owner) is not Pin or value.nbytes <= c.BUFFER_MAX or not value.flags.forc:
        return value.copy("K")
    cdef PyArrayObject *array = <PyArrayObject *>value
    cdef c.board *board = &(<Pin>owner).attachment.board
    cdef size_t offset = <const uint8_t *>PyArray_DATA(array) - board.read_only
    cdef size_t lead = offset % sysconf(_SC_PAGESIZE), length = lead + PyArray_NBYTES(array)
    if offset >= board.header.size:  # A loan, which lies in the writable mapping.
        return value.copy("K")
    mapping = map_privately(board.fd, offset - lead, length, spares)
    if mapping is None:
        return value.copy("K")
    cdef PrivatePages pages = PrivatePages.__new__(PrivatePages)
    pages.pin, pages.mapping, pages.spares = owner, mapping, spares
    cdef Shape shape
    measure_shape(&shape, value.shape, value.dtype)
    shape.fortran = is_fortran(array)
    return array_over(<uint8_t *>pages.mapping.start + lead, value.dtype, &shape, pages, True)
