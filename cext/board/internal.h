/* What the files of the core share with each other. */
#ifndef SHOAL_INTERNAL_H
#define SHOAL_INTERNAL_H

#include "board.h"

/* Separates two steps of a protocol. The compiler may move no store across it, so a killed process
 * has done a prefix of the steps. Test builds can kill or pause a process at each one. */
#ifdef BOARD_CRASH_POINTS
void board_crash_point(const char *name);
#else
#define board_crash_point(name) ((void)0)
#endif
#define STEP(name)                                                                                 \
    (atomic_signal_fence(memory_order_seq_cst), board_crash_point(name),                           \
     atomic_signal_fence(memory_order_seq_cst))

#define LOAD(place, order) atomic_load_explicit(&(place), memory_order_##order)
#define STORE(place, value, order) atomic_store_explicit(&(place), (value), memory_order_##order)
#define FENCE(order) atomic_thread_fence(memory_order_##order)

#define TRY(call)                                                                                  \
    do {                                                                                           \
        enum status failure = (call);                                                              \
        if (failure != BOARD_OK)                                                                   \
            return failure;                                                                        \
    } while (0)

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline void raise_to(_Atomic uint32_t *mark, uint32_t value) {
    uint32_t seen = atomic_load(mark);
    while (seen < value && !atomic_compare_exchange_weak(mark, &seen, value)) {
    }
}

static inline participant self(struct board *board) {
    return LOAD(board->self, acquire);
}
static inline enum status joined(struct board *board) {
    return self(board) ? BOARD_OK : board_join(board);
}
static inline uint32_t slot_number(uint64_t participant_or_stage) {
    return participant_or_stage & ((1u << SLOT_BITS) - 1);
}
static inline struct slot *own_slot(struct board *board) {
    return &board->slots[slot_number(self(board))];
}
static inline uint32_t index_of(struct board *board, const struct entry *entry) {
    return (uint32_t)(entry - board->entries);
}
static inline struct key key_of(const struct entry *entry) {
    return (struct key){entry->key, entry->key_length, LOAD(entry->hash, relaxed)};
}
static inline bool in_use(const struct entry *entry) {
    return LOAD(entry->incarnation, acquire) & 1;
}
static inline uint32_t capacity(const struct block *block) {
    return (uint32_t)((uint64_t)block->units * HEAP_UNIT - sizeof *block);
}

/* An entry's cells: its own two, or its ring. */
struct cells {
    struct cell *first;
    uint32_t count;
};
static inline struct cells cells_in(struct board *board, struct entry *entry, uint64_t shape) {
    if ((heap_ref)shape == 0)
        return (struct cells){entry->cells, 2};
    struct ring *ring = (struct ring *)board_payload(board, (heap_ref)shape);
    return (struct cells){ring->cells, *(volatile uint32_t *)&ring->count};
}
static inline struct cell *cell_at(struct cells cells, uint64_t version) {
    return &cells.first[cells.count == 2 ? version & 1 : version % cells.count];
}

/* These three are for the holder of the entry's latch. */
static inline struct cells cells_of(struct board *board, struct entry *entry) {
    return cells_in(board, entry, LOAD(entry->shape, relaxed));
}
static inline uint64_t version_of(const struct entry *entry) {
    return LOAD(entry->state, relaxed) >> 1;
}
static inline struct cell *current_cell(struct board *board, struct entry *entry) {
    return cell_at(cells_of(board, entry), version_of(entry));
}

/* segment.c */
enum status reserve(int fd, uint64_t offset, uint64_t length);
int64_t unix_ns(void);
int64_t coarse_unix_ns(void); /* Up to a few milliseconds behind, and much cheaper. */

/* participant.c */
void participant_enrol(struct board *);
void participant_leave(struct board *);
uint32_t thread_number(void);
bool keeps_slot(struct board *, participant); /* It lives, or a child has its views. */
bool alive_at(struct board *, struct moment *, participant);

/* pins.c */
bool is_pinned(struct board *, heap_ref);

/* bell.c */
void channel_flush(struct board *, uint32_t channel);
/* The caller's last store must be seq_cst: with this load, it pairs with the fence in bell_arm. An
 * acquire load would not do, since aarch64 may then perform it before the store. */
static inline void channel_ring(struct board *board, uint32_t channel) {
    if (LOAD(board->header->channels[channel], seq_cst))
        channel_flush(board, channel);
}

/* pattern.c */
void channels_of_key(struct key, uint16_t channels[KEY_CHANNELS]);

/* latch.c. With no obstacle to fill in, they give up without spinning. */
enum status latch(struct board *, struct entry *, struct obstacle *);
void unlatch(struct board *, struct entry *);
enum status latch_key(struct board *, struct key, bool create, struct key_ref *, struct obstacle *);
enum status latch_keys(struct board *, struct txn *, bool create, struct obstacle *);
enum status latch_all(struct board *, uint32_t count, struct obstacle *);
enum status space_lock(struct board *, struct obstacle *);
void space_unlock(struct board *);

/* cells.c: for the holder of the entry's latch. */
enum status cells_make_room(struct board *, struct entry *, const struct op *, struct obstacle *);
void cells_fill(struct board *, struct entry *, const struct op *, enum cell_kind, struct moment *);
void cells_advance(struct board *, struct entry *);
bool cells_settle(struct board *, struct entry *,
                  struct moment *); /* Whether the key is present. */
void cells_strip(struct board *, struct entry *);
void cells_repair(struct board *, struct entry *);

/* read.c */
int64_t now_at(struct moment *);
bool has_lapsed(struct board *, const struct cell *, struct moment *);
static inline bool can_lapse(const struct cell *cell) {
    return cell->deadline_ns || cell->flags & CELL_EPHEMERAL;
}

/* keys.c. All but the first are for the holder of the space lock. */
enum status key_create(struct board *, struct key, struct key_ref *, struct obstacle *);
void key_forget(struct board *, struct entry *);
void keys_rebuild(struct board *);

/* heap.c. All but the first are for the holder of the space lock. */
enum status heap_allocate(struct board *, uint32_t, enum block_use, heap_ref *, struct obstacle *);
void heap_collect(struct board *);
void heap_gather_retired(struct board *);
void heap_condemn(struct board *, heap_ref);
void heap_rebuild(struct board *);
uint32_t heap_bin(uint32_t units);

/* tidy.c: for the holder of the space lock. */
enum urgency { KEEP_KEYS, FORGET_OLD_KEYS, SPARE_LATEST_KEYS, FORGET_ABSENT_KEYS };
void tidy_entries(struct board *, enum urgency);
void tidy_feed(struct board *);
void tidy_heap(struct board *);

/* locks.c: for the holder of the entry's latch. */
enum status locks_admit_write(struct board *, struct entry *, struct obstacle *);
bool locks_are_held(struct board *, struct entry *);

/* feed.c */
uint64_t feed_announce(struct board *, struct entry *); /* Returns its position. */

#endif
