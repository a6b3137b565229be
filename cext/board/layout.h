/* Everything that lives in the shared segment, in the order of the file:
 *
 *   header | slots | feed | buckets | entries | heap
 *
 * Zeroed memory is a valid empty state for every table. README.md explains the protocols. */
#ifndef SHOAL_LAYOUT_H
#define SHOAL_LAYOUT_H

#include <assert.h>
#include <stdatomic.h>
#include <stdint.h>

#define BOARD_MAGIC UINT64_C(0x0a42426c616f6853) /* "ShoalBB\n" */

enum {
    BOARD_FORMAT = 1,
    KEY_MAX = 120,
    INLINE_MAX = 86,   /* A value up to this size lives in its cell, */
    BUFFER_MAX = 4096, /* up to this in a buffer that the cell reuses, above it in a fresh block. */
    ROOMY_MAX = INLINE_MAX - 8, /* Up to this, it leaves room in its cell for a commit's number. */
    HISTORY_MAX = 65536,
    INDEX_BITS = 24,
    SLOT_BITS = 10,
    SLOT_PINS = 512,
    SLOT_HOLDS = 248,
    HEAP_UNIT = 64,
    HEAP_BINS = 128,
    BELLS = 64,
    KEY_CHANNELS = 6, /* Any key, this key, and its first four dotted prefixes. */
};

/* What a sleeper can ask to be woken for. */
enum {
    CHANGE_CHANNELS = 4096,
    LOCK_CHANNELS = 64,
    CHANNEL_LATCH = CHANGE_CHANNELS,
    CHANNEL_HOLD = CHANNEL_LATCH + LOCK_CHANNELS,
    CHANNEL_SPACE = CHANNEL_HOLD + LOCK_CHANNELS,
    CHANNELS = CHANNEL_SPACE + 8,
};

/* pid:22 | serial:32 | slot:10. The serial is its identity; the pid is only for messages. */
typedef uint64_t participant;

/* The place of a block's payload, in HEAP_UNITs from the start of the heap. 0 is no block. */
typedef uint32_t heap_ref;

struct bell {
    _Alignas(64) _Atomic uint32_t rings; /* A futex. */
};

struct header {
    uint64_t magic;
    uint32_t format;
    uint32_t max_keys;
    uint64_t size;
    uint64_t epoch;
    _Atomic uint32_t slots_used; /* No slot from here up was ever taken. */
    _Atomic uint32_t last_serial;

    _Alignas(64) _Atomic uint64_t feed_hint; /* At or before the end of the feed. */
    _Alignas(64) _Atomic heap_ref retired;   /* A stack of blocks that their cells have let go. */

    _Atomic int32_t key_count; /* Near enough: it lags expiry, and each sweep counts afresh. */

    /* The space lock guards the rest of this group, the free blocks and the key index. */
    _Alignas(64) _Atomic participant space_lock;
    uint64_t version_floor;        /* No forgotten key had a higher version. */
    _Atomic uint32_t entries_used; /* No entry from here up was ever taken. */
    _Atomic heap_ref heap_end;
    uint32_t creations; /* Since the last sweep. */
    /* Derived: rebuilt whenever a holder of the space lock has died. */
    uint32_t free_entries;
    heap_ref limbo; /* Retired blocks that a view still pins. */
    _Atomic uint32_t units_used;
    uint64_t bins_filled[HEAP_BINS / 64];
    heap_ref bins[HEAP_BINS];
    uint64_t tidied; /* The feed position that tidy_feed has reached. It is only a hint. */

    struct bell bells[BELLS];
    _Atomic uint64_t channels[CHANNELS]; /* Each is the set of bells to ring. */
};

enum hold_mode { HOLD_READ = 1, HOLD_WRITE, HOLD_WAITING };

/* In a waiting hold: it is a reader's, whose turn comes when the present writer leaves. */
#define HOLD_NEXT_READER (UINT64_C(1) << 63)

/* What one process holds. It all lapses with the process: it counts only while `id` lives. */
struct slot {
    _Atomic participant claim;  /* Taken first; */
    _Atomic participant id;     /* published once the last owner's traces are gone. */
    _Atomic uint64_t committed; /* The ticket of the last transaction committed from this slot. */
    _Atomic uint32_t committing;
    _Atomic uint32_t pins_used;
    _Atomic uint32_t holds_used;
    _Alignas(64) _Atomic heap_ref pins[SLOT_PINS];
    _Atomic uint64_t holds[SLOT_HOLDS]; /* next reader:1 | owner:31 | entry:30 | mode:2 */
};

enum cell_kind { CELL_EMPTY, CELL_SET, CELL_DELETED, CELL_EXPIRED };
enum cell_flag {
    CELL_EPHEMERAL = 1,
    CELL_AFTER_EXPIRY = 2, /* How the previous life ended. */
    CELL_NUMBERED = 4,     /* It bears its commit's number. The first release writes none. */
};

/* One version of one key. Its commit's number follows whatever value is in `data`, or, where that
 * leaves no room, is in a buffer in `block`. The first release looks in neither place. */
struct cell {
    uint64_t born; /* The first version of this life of the key. */
    int64_t unix_ns;
    int64_t deadline_ns; /* Monotonic; 0 for none. */
    participant writer;
    uint32_t length;
    heap_ref block;
    uint8_t kind;
    uint8_t flags;
    uint8_t data[INLINE_MAX];
};

/* The cells of a key with history. */
struct ring {
    uint32_t count;
    _Alignas(64) struct cell cells[];
};

/* What the contracts that match a key come to. Zero means "not declared". */
struct terms {
    int64_t ttl_ns;
    uint64_t type;
    participant owner;
    uint32_t history;
};

/* Whose sleep a change should end: everyone's that concerns the key, or only the key's own. */
enum unrung { RING_NONE, RING_ALL, RING_OWN };

/* One key. Version v is in cell v % count, and the cell after it is the spare. */
struct entry {
    _Atomic uint64_t state; /* version:63 | staged:1 */
    _Atomic participant latch;
    _Atomic uint64_t incarnation; /* Odd while the entry is in use. */
    _Atomic uint64_t shape;       /* generation:32 | ring:32; no ring means `cells` */
    _Atomic uint64_t stage;       /* ticket:54 | slot:10, while staged */
    _Atomic uint64_t announced;   /* The feed position of the last write. */
    _Atomic uint32_t hash;
    _Atomic uint32_t next; /* In the bucket's chain. */
    uint8_t key_length;
    uint8_t maybe_held; /* Some slot may have a hold on this key. */
    _Atomic uint8_t write_held;
    uint8_t unrung; /* For a change under the present latch. */
    _Atomic uint32_t lock_waits;

    struct terms terms;
    uint64_t terms_version; /* Of the contracts that `terms` came from. */
    uint64_t base_version;  /* Before the first write of this incarnation. */
    uint16_t channels[KEY_CHANNELS];
    uint32_t next_free;

    uint64_t created_at; /* A feed position: earlier items are of earlier incarnations. */
    char key[KEY_MAX];
    struct cell cells[2];
};

enum block_state { BLOCK_FREE, BLOCK_USED, BLOCK_RETIRED };
enum block_use { USE_BUFFER, USE_RING, USE_VALUE /* the only one that can be pinned */ };

/* Stands just before its payload. `units` and `state` are the truth about the heap. */
struct block {
    uint32_t units;
    uint32_t previous_units;
    heap_ref next;
    heap_ref previous;
    _Atomic participant holder; /* Who has it in hand; 0 while it belongs to `entry`. */
    _Atomic uint32_t entry;
    uint8_t state;
    uint8_t use;
};

static_assert(sizeof(struct header) == 38720, "the layout changed: raise BOARD_FORMAT");
static_assert(sizeof(struct slot) == 4096, "the layout changed: raise BOARD_FORMAT");
static_assert(sizeof(struct cell) == 128, "the layout changed: raise BOARD_FORMAT");
static_assert(sizeof(struct entry) == 512, "the layout changed: raise BOARD_FORMAT");
static_assert(sizeof(struct block) == 32, "the layout changed: raise BOARD_FORMAT");
static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics must work between processes");

#endif
