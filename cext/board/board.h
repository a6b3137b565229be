/* The blackboard's C interface.
 *
 * No call here sleeps on another process, apart from board_await and bell_sleep. One that would
 * have to returns BOARD_BUSY, holding nothing, and describes the obstacle: the caller decides how
 * long to wait, and tries again. Every call is safe from any thread. */
#ifndef SHOAL_BOARD_H
#define SHOAL_BOARD_H

#include "layout.h"

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

enum status {
    BOARD_OK,
    BOARD_ABSENT,   /* No such key, version or feed item. */
    BOARD_GONE,     /* The entry is another key's by now, or the feed has lapped the cursor. */
    BOARD_CONFLICT, /* A version was not the expected one. */
    BOARD_BUSY,
    BOARD_STALE, /* The caller's copy of the contracts is out of date. */
    BOARD_NO_MEMORY,
    BOARD_NO_TMPFS,
    BOARD_NO_KEYS,
    BOARD_NO_SLOTS,
    BOARD_NO_HOLDS,
    BOARD_WRONG_TYPE,
    BOARD_NOT_OWNER,
    BOARD_DEADLOCK,
    BOARD_FOREIGN,
    BOARD_NEWER,
    BOARD_TRUNCATED,
    BOARD_ERRNO,
};

enum { CHANNEL_SET_BYTES = CHANGE_CHANNELS / 8 };

#define NO_ENTRY UINT32_MAX
#define ANY_VERSION UINT64_MAX
#define CONTRACTS_ENTRY 0 /* Its key has no text. It is in no index, scan or watch. */

/* Where the tables lie. It follows from the size and the number of keys alone. */
struct plan {
    uint32_t slots, feed_bits, buckets;
    uint64_t slots_at, feed_at, buckets_at, entries_at, heap_at;
    heap_ref heap_limit; /* 0 if the tables leave no room. */
};

/* One process's attachment to a segment. */
struct board {
    struct header *header;
    struct slot *slots;
    _Atomic uint64_t *feed;    /* lap:40 | entry:24 */
    _Atomic uint64_t *buckets; /* removals:32 | first entry:32 */
    struct entry *entries;
    uint8_t *heap;
    const uint8_t *read_only; /* A second mapping of the segment, for views. */
    struct plan plan;
    int fd;
    int64_t swept_ns; /* When this process last swept a full board for a new key. */

    _Atomic participant self; /* 0 after a fork, until it is next needed. */
    int life_fd;              /* Holds the lock that tells others that this process lives. */
    _Atomic uint32_t views;
    bool views_shared; /* With a forked child that found no slot: they are never unpinned. */
    pthread_mutex_t commit_mutex;
    participant child;
    int child_life_fd;
    struct board *next;
};

struct key {
    const char *text;
    uint32_t length, hash;
};

struct key_ref {
    uint32_t index;
    uint64_t incarnation;
};

/* Why a call failed. Start with it zeroed, keep it across retries, and end with board_give_up. */
struct obstacle {
    participant holder;
    _Atomic uint64_t *word; /* The way may be clear once this no longer holds `value`. */
    uint64_t value;
    uint32_t channel;
    _Atomic uint64_t *queued; /* The caller's place among those who wait for a key. */
    uint32_t task;            /* Set by the caller: the coroutine that it acts for, or 0. */
    uint64_t needed;          /* Bytes. */
    struct key key;
};

/* Judges expiry, so that several keys can be judged as of one instant. Start with it zeroed. */
struct moment {
    int64_t now_ns;
    int64_t unix_ns; /* The time that writes made at this moment bear. */
    int64_t commit;  /* Their number: one more than the feed position of the first. */
    uint32_t known;
    participant living[8];
};

struct reading {
    uint64_t version;
    struct cell cell;
    const uint8_t *data;
    _Atomic heap_ref *pin; /* If set, `data` is in the segment: end with pin_drop or view_keep. */
    uint8_t buffer[BUFFER_MAX];
};

static inline bool is_crowded(uint32_t length) {
    return length > ROOMY_MAX && length <= INLINE_MAX;
}
static inline uint32_t commit_offset(uint32_t length) {
    return length <= ROOMY_MAX ? length : 0;
}

/* The number of the commit that wrote what was read, with its data. Unnumbered writes come before
 * all others, in order of time. */
static inline int64_t reading_commit(const struct reading *reading) {
    const struct cell *cell = &reading->cell;
    int64_t commit = INT64_MIN + cell->unix_ns;
    if (cell->flags & CELL_NUMBERED)
        memcpy(&commit,
               is_crowded(cell->length) ? reading->buffer
                                        : cell->data + commit_offset(cell->length),
               sizeof commit);
    return commit;
}

struct contract {
    struct key pattern;
    struct terms terms;
};

/* A private copy of the declarations, the most specific first. */
struct contracts {
    uint64_t version;
    uint32_t count;
    struct contract *items;
};

enum action { ACTION_READ, ACTION_SET, ACTION_DELETE };

/* What a set takes over from the version before it, if the key is present. */
enum keep {
    KEEP_DEADLINE = 1,
    KEEP_OWNER = 2,
    KEEP_TYPE = 4,  /* The value is the same one. */
    KEEP_QUIET = 8, /* Its announcement: the write is not in the feed, and watchers are not told. */
};

/* What a transaction, or a single write, does with one key. */
struct op {
    struct key key;
    enum action action;
    uint64_t expected; /* A version, 0 for "absent", or ANY_VERSION. */

    const uint8_t *data; /* Up to BUFFER_MAX bytes; */
    heap_ref block;      /* more come in a block from board_allocate, which success takes over. */
    uint32_t length;
    int64_t ttl_ns; /* 0 for the declared one. */
    uint64_t type;
    bool ephemeral;
    uint8_t keep;

    struct key_ref ref; /* Filled in by the board. */
    uint64_t stamp;     /* The entry's version when read, or its bucket's word if it had none. */
    uint64_t written;   /* The new version; 0 if there was nothing to delete. */
};

/* The keys of a transaction. The caller owns `ops`; the rest starts zeroed. */
struct txn {
    struct op **ops;
    uint32_t count;
    uint8_t *filter; /* The hashes read, once there are many. */
    bool calm;       /* No change to them can have been missed before `cursor`. */
    uint64_t cursor;
    int64_t first_deadline_ns;
};

struct lock {
    _Atomic uint64_t *hold;
    participant owner;
    bool recovered;
    bool passing; /* Set by the holder: it mends nothing, so the next one is told as it was. */
};

/* segment.c */
struct plan board_plan(uint64_t size, uint32_t max_keys);
enum status board_format(int fd, uint64_t size, uint32_t max_keys, uint64_t epoch);
enum status board_attach(struct board *, int fd); /* Takes over fd on success. */
void board_detach(struct board *);
int64_t monotonic_ns(void);

/* participant.c */
enum status board_join(struct board *);
bool board_is_alive(struct board *, participant);
static inline uint32_t participant_pid(participant who) {
    return (uint32_t)(who >> (32 + SLOT_BITS));
}

/* pins.c */
_Atomic heap_ref *pin_take(struct board *, heap_ref);
void pin_drop(_Atomic heap_ref *);
bool view_keep(struct board *); /* Whether one more pin may outlive the call that took it. */
void view_drop(struct board *, uint32_t pin);
uint32_t pin_number(struct board *, _Atomic heap_ref *);

/* bell.c */
uint32_t bell_of_thread(struct board *);
uint32_t bell_arm(struct board *, uint32_t bell, const uint16_t *channels, size_t count);
void bell_sleep(struct board *, uint32_t bell, uint32_t ticket, int64_t timeout_ns);
void bell_ring(struct board *, uint32_t bell);
void board_await(struct board *, const struct obstacle *, int64_t timeout_ns);

/* pattern.c */
bool pattern_is_exact(struct key pattern);
bool pattern_matches(struct key pattern, struct key);
uint16_t pattern_channel(struct key pattern);
uint16_t key_channel(struct key);

/* keys.c */
struct key board_key(struct board *, const char *text, uint32_t length);
static inline _Atomic uint64_t *bucket_of(struct board *board, uint32_t hash) {
    return &board->buckets[hash & (board->plan.buckets - 1)];
}
struct key_ref board_find(struct board *, struct key);
struct listing {
    struct key_ref ref;
    uint64_t base_version, created_at;
    uint32_t length;
    char text[KEY_MAX];
};
bool board_list(struct board *, uint32_t index, struct listing *); /* False if not in use. */

/* read.c. BOARD_ABSENT from board_read still fills in the version and the cell. */
uint64_t board_version(struct board *, uint32_t index);
enum status board_get(struct board *, struct key, struct reading *);
enum status board_read(struct board *, struct key_ref, struct moment *, bool data,
                       struct reading *);
enum status board_read_version(struct board *, struct key_ref, uint64_t version, struct reading *);
uint64_t board_oldest(struct board *, uint32_t index); /* History holds nothing before this. */
bool board_spin(struct board *, struct key, uint64_t after, int64_t timeout_ns);

/* write.c */
enum status board_write(struct board *, struct op *, const struct contracts *, struct obstacle *);
enum status board_commit(struct board *, struct txn *, const struct contracts *, struct obstacle *);
void board_settle(struct board *, struct key_ref); /* Records an expiry, and repairs, if it can. */

/* txn.c */
enum status txn_read(struct board *, struct txn *, struct op *, struct reading *);
enum status txn_stamp(struct board *, struct op *, struct moment *, bool data, struct reading *);
bool txn_unchanged(struct board *, struct op *, struct moment *);
void txn_end(struct txn *);

/* latch.c. Holding writers back, for a reader who could not get one instant otherwise. */
enum status board_freeze(struct board *, struct txn *, struct obstacle *);
void board_thaw(struct board *, struct txn *);
enum status board_freeze_all(struct board *, uint32_t *count, struct obstacle *);
void board_thaw_all(struct board *, uint32_t count);
bool board_is_latched(struct board *, uint32_t index);

/* locks.c */
enum status board_lock(struct board *, struct key, enum hold_mode, struct lock *,
                       struct obstacle *);
void board_unlock(struct board *, struct lock *);
void board_give_up(struct board *, struct obstacle *);
static inline uint32_t hold_entry(uint64_t hold) {
    return (uint32_t)hold >> 2;
}
static inline uint32_t hold_owner(uint64_t hold) { /* A thread's number, or a coroutine's. */
    return (uint32_t)((hold & ~HOLD_NEXT_READER) >> 32);
}
uint32_t obstacle_owner(const struct obstacle *); /* 0 unless a user's lock is in the way. */
static inline enum hold_mode hold_mode(uint64_t hold) {
    return (enum hold_mode)(hold & 3);
}

/* Starts to fetch the cache lines that a read, or a write, of a key with no history will need. */
static inline void board_prefetch(struct board *board, struct key_ref ref, bool writing) {
    if (!(ref.incarnation & 1))
        return;
    const char *entry = (const char *)&board->entries[ref.index];
    for (size_t at = 0; at < sizeof(struct entry);
         at = at ? at + 64 : offsetof(struct entry, cells))
        if (writing)
#ifdef __x86_64__ /* The built-in would fetch to read, unless compiled for one processor. */
            __asm__("prefetchw %0" : : "m"(entry[at]));
#else
            __builtin_prefetch(entry + at, 1);
#endif
        else
            __builtin_prefetch(entry + at);
}

/* These start to fetch a key's bucket, and the first entry that a search for it will look at. */
static inline void board_prefetch_bucket(struct board *board, struct key key) {
    __builtin_prefetch(bucket_of(board, key.hash));
}
static inline void board_prefetch_key(struct board *board, struct key key) {
    uint64_t word = atomic_load_explicit(bucket_of(board, key.hash), memory_order_relaxed);
    __builtin_prefetch(&board->entries[(uint32_t)word]);
}

/* heap.c, tidy.c */
enum status board_allocate(struct board *, uint32_t length, heap_ref *, struct obstacle *);
void heap_retire(struct board *, heap_ref);     /* Gives back a block that no write took over. */
void board_tidy(struct board *, bool thorough); /* Does nothing if it would have to wait. */
/* Gives the pages of free blocks back to the kernel. Only for a board whose file system has no size
 * limit, since they are not reserved again before their next use. */
void board_trim(struct board *);
static inline uint8_t *board_payload(struct board *board, heap_ref ref) {
    return board->heap + (uint64_t)ref * HEAP_UNIT;
}
static inline struct block *board_block(struct board *board, heap_ref ref) {
    return (struct block *)board_payload(board, ref) - 1;
}

/* feed.c */
uint64_t feed_end(struct board *);
enum status feed_item(struct board *, uint64_t position, uint32_t *index);
/* Moves the cursor up to the next write before `end` on one of a bit set of channels. */
enum status feed_seek(struct board *, uint64_t *cursor, uint64_t end, const uint8_t *channels,
                      struct listing *);

/* check.c */
typedef void fault_report(void *context, const char *fault, uint64_t place);
enum status board_check(struct board *, fault_report *, void *context, struct obstacle *);

#endif
