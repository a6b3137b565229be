# board.h, as Cython sees it. The C compiler makes each access to an _Atomic field atomic.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef extern from "board.h" nogil:
    enum:
        KEY_MAX, BUFFER_MAX, SLOT_HOLDS, HEAP_UNIT, BELLS, CHANNEL_SET_BYTES, CONTRACTS_ENTRY
        ROOMY_MAX, KEEP_DEADLINE, KEEP_OWNER, KEEP_TYPE, KEEP_QUIET
        CELL_SET, CELL_EXPIRED, CELL_EPHEMERAL, CELL_AFTER_EXPIRY
    const uint32_t NO_ENTRY
    const uint64_t ANY_VERSION

    enum status:
        BOARD_OK, BOARD_ABSENT, BOARD_GONE, BOARD_CONFLICT, BOARD_BUSY, BOARD_STALE
        BOARD_NO_MEMORY, BOARD_NO_TMPFS, BOARD_NO_KEYS, BOARD_NO_SLOTS, BOARD_NO_HOLDS
        BOARD_WRONG_TYPE, BOARD_NOT_OWNER, BOARD_DEADLOCK
        BOARD_FOREIGN, BOARD_NEWER, BOARD_TRUNCATED, BOARD_ERRNO
    enum action:
        ACTION_READ, ACTION_SET, ACTION_DELETE
    enum hold_mode:
        HOLD_READ, HOLD_WRITE, HOLD_WAITING

    ctypedef uint64_t participant
    ctypedef uint32_t heap_ref
    ctypedef uint32_t pin "_Atomic heap_ref"
    ctypedef uint64_t word "_Atomic uint64_t"

    struct header:
        uint32_t max_keys, slots_used, entries_used, heap_end, units_used
        uint64_t size, epoch
        int32_t key_count
    struct slot:
        participant id
        uint32_t pins_used, holds_used
        pin *pins
        word *holds
    struct cell:
        uint64_t born
        int64_t unix_ns, deadline_ns
        participant writer
        uint32_t length
        uint8_t kind, flags
    struct terms:
        int64_t ttl_ns
        uint64_t type
        participant owner
        uint32_t history
    struct entry:
        participant latch
        uint64_t announced
        uint32_t lock_waits
    struct block:
        uint32_t units
    struct plan:
        uint32_t slots
        heap_ref heap_limit
    struct board:
        header *header
        slot *slots
        entry *entries
        const uint8_t *read_only
        plan plan
        int fd
        participant self
    struct key:
        const char *text
        uint32_t length, hash
    struct key_ref:
        uint32_t index
        uint64_t incarnation
    struct obstacle:
        participant holder
        word *word
        word *queued
        uint32_t task
        uint64_t value, needed
        key key
    struct moment:
        int64_t now_ns
        uint32_t known
    struct reading:
        uint64_t version
        cell cell
        const uint8_t *data
        pin *pin
    struct contract:
        key pattern
        terms terms
    struct contracts:
        uint64_t version
        uint32_t count
        contract *items
    struct op:
        key key
        action action
        uint64_t expected, type, written
        const uint8_t *data
        heap_ref block
        uint32_t length
        int64_t ttl_ns
        bint ephemeral
        uint8_t keep
        key_ref ref
    struct txn:
        op **ops
        uint32_t count
    struct lock:
        word *hold
        bint recovered, passing
    struct listing:
        key_ref ref
        uint64_t base_version
        uint32_t length
        char *text
    ctypedef void fault_report(void *context, const char *fault, uint64_t place) noexcept

    status board_format(int fd, uint64_t size, uint32_t max_keys, uint64_t epoch)
    status board_attach(board *, int fd)
    void board_detach(board *)
    int64_t monotonic_ns()

    status board_join(board *)
    bint board_is_alive(board *, participant)
    uint32_t participant_pid(participant)

    pin *pin_take(board *, heap_ref)
    void pin_drop(pin *)
    uint32_t pin_number(board *, pin *)
    bint view_keep(board *)
    void view_drop(board *, uint32_t pin)

    uint32_t bell_of_thread(board *)
    uint32_t bell_arm(board *, uint32_t bell, const uint16_t *channels, size_t count)
    void bell_sleep(board *, uint32_t bell, uint32_t ticket, int64_t timeout_ns)
    void bell_ring(board *, uint32_t bell)
    void board_await(board *, const obstacle *, int64_t timeout_ns)

    bint pattern_is_exact(key pattern)
    bint pattern_matches(key pattern, key)
    uint16_t pattern_channel(key pattern)
    uint16_t key_channel(key)

    key board_key(board *, const char *text, uint32_t length)
    key_ref board_find(board *, key)
    bint board_list(board *, uint32_t index, listing *)

    int64_t reading_commit(const reading *)
    uint64_t board_version(board *, uint32_t index)
    status board_get(board *, key, reading *)
    status board_read(board *, key_ref, moment *, bint data, reading *)
    status board_read_version(board *, key_ref, uint64_t version, reading *)
    uint64_t board_oldest(board *, uint32_t index)
    void board_prefetch(board *, key_ref, bint writing)
    void board_prefetch_bucket(board *, key)
    void board_prefetch_key(board *, key)
    bint board_spin(board *, key, uint64_t after, int64_t timeout_ns)

    status board_write(board *, op *, const contracts *, obstacle *)
    status board_commit(board *, txn *, const contracts *, obstacle *)
    void board_settle(board *, key_ref)

    status txn_read(board *, txn *, op *, reading *)
    status txn_stamp(board *, op *, moment *, bint data, reading *)
    bint txn_unchanged(board *, op *, moment *)
    void txn_end(txn *)

    status board_freeze(board *, txn *, obstacle *)
    void board_thaw(board *, txn *)
    status board_freeze_all(board *, uint32_t *count, obstacle *)
    void board_thaw_all(board *, uint32_t count)
    bint board_is_latched(board *, uint32_t index)

    status board_lock(board *, key, hold_mode, lock *, obstacle *)
    void board_unlock(board *, lock *)
    void board_give_up(board *, obstacle *)
    uint32_t obstacle_owner(const obstacle *)
    uint32_t hold_entry(uint64_t hold)
    hold_mode mode_of_hold "hold_mode"(uint64_t hold)

    status board_allocate(board *, uint32_t length, heap_ref *, obstacle *)
    void heap_retire(board *, heap_ref)
    void board_tidy(board *, bint thorough)
    void board_trim(board *)
    uint8_t *board_payload(board *, heap_ref)
    block *board_block(board *, heap_ref)

    uint64_t feed_end(board *)
    status feed_seek(board *, uint64_t *cursor, uint64_t end, const uint8_t *channels, listing *)

    status board_check(board *, fault_report *, void *context, obstacle *)
