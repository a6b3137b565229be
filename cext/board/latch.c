/* Latches: the short locks inside an operation. Each key has one, and the space lock is another.
 *
 * Invariant: nobody sleeps while holding one, so a paused process delays only what it holds itself.
 * Death:     the word names its holder. Whoever finds the holder dead swaps in their own name and
 *            repairs. Repair is idempotent, so the repairer may die in turn. */
#include "internal.h"

#include <sched.h>
#include <stdlib.h>

enum { SPINS = 200, FREEZE_YIELDS = 100, FEW_OPS = 32 };

/* Returns BOARD_OK, BOARD_BUSY, or BOARD_GONE when it was taken from the dead. */
static enum status contend(struct board *board, _Atomic participant *word, uint32_t channel,
                           struct obstacle *obstacle) {
    for (int spins = obstacle ? SPINS : 0;; relax()) {
        participant holder = LOAD(*word, relaxed);
        if (holder != 0 && spins-- > 0)
            continue;
        if (holder != 0 && board_is_alive(board, holder)) {
            if (obstacle) {
                obstacle->holder = obstacle->value = holder;
                obstacle->word = word;
                obstacle->channel = channel;
            }
            return BOARD_BUSY;
        }
        if (atomic_compare_exchange_strong(word, &holder, self(board)))
            return holder ? BOARD_GONE : BOARD_OK;
    }
}

static uint32_t latch_channel(struct board *board, struct entry *entry) {
    return CHANNEL_LATCH + index_of(board, entry) % LOCK_CHANNELS;
}

enum status latch(struct board *board, struct entry *entry, struct obstacle *obstacle) {
    participant none = 0;
    if (!atomic_compare_exchange_strong(&entry->latch, &none, self(board))) {
        enum status status = contend(board, &entry->latch, latch_channel(board, entry), obstacle);
        if (status == BOARD_BUSY) {
            entry->lock_waits += obstacle != NULL;
            return status;
        }
        if (status == BOARD_GONE) {
            STEP("latch.inherited");
            cells_repair(board, entry);
        }
    }
    /* Pairs with the acquire fence in read.c: whoever sees what is written from here on also sees
     * the state that allowed it. */
    FENCE(release);
    STEP("latch.taken");
    return BOARD_OK;
}

/* Whom to wake once a latch is dropped. By then the entry may be another key's. */
struct sleepers {
    uint16_t channels[KEY_CHANNELS];
    enum unrung unrung;
    uint32_t latch_channel;
};

static inline void drop_latch(struct board *board, struct entry *entry, struct sleepers *sleepers) {
    sleepers->unrung = entry->unrung;
    sleepers->latch_channel = latch_channel(board, entry);
    entry->unrung = RING_NONE;
    memcpy(sleepers->channels, entry->channels, sizeof sleepers->channels);
    STEP("latch.finished");
    atomic_exchange(&entry->latch, 0);
    STEP("latch.released");
}

static inline void wake(struct board *board, const struct sleepers *sleepers) {
    for (int i = 0; sleepers->unrung == RING_ALL && i < KEY_CHANNELS - 1; i++)
        channel_ring(board, sleepers->channels[i]);
    if (sleepers->unrung)
        channel_ring(board, sleepers->channels[KEY_CHANNELS - 1]);
    channel_ring(board, sleepers->latch_channel);
}

void unlatch(struct board *board, struct entry *entry) {
    struct sleepers sleepers;
    drop_latch(board, entry, &sleepers);
    wake(board, &sleepers);
}

bool board_is_latched(struct board *board, uint32_t index) {
    return LOAD(board->entries[index].latch, acquire) != 0;
}

enum status space_lock(struct board *board, struct obstacle *obstacle) {
    enum status status = contend(board, &board->header->space_lock, CHANNEL_SPACE, obstacle);
    if (status == BOARD_BUSY)
        return status;
    if (status == BOARD_GONE) {
        STEP("space.inherited");
        heap_rebuild(board);
        keys_rebuild(board);
    }
    STEP("space.taken");
    return BOARD_OK;
}

void space_unlock(struct board *board) {
    STEP("space.finished");
    atomic_exchange(&board->header->space_lock, 0);
    channel_ring(board, CHANNEL_SPACE);
}

enum status latch_key(struct board *board, struct key key, bool create, struct key_ref *ref,
                      struct obstacle *obstacle) {
    for (;;) {
        *ref = board_find(board, key);
        if (ref->index == NO_ENTRY)
            TRY(create ? key_create(board, key, ref, obstacle) : BOARD_ABSENT);
        STEP("latch.found");
        struct entry *entry = &board->entries[ref->index];
        TRY(latch(board, entry, obstacle));
        if (LOAD(entry->incarnation, acquire) == ref->incarnation)
            return BOARD_OK;
        unlatch(board, entry);
    }
}

static int by_hash(const void *left, const void *right) {
    uint32_t a = (*(struct op *const *)left)->key.hash, b = (*(struct op *const *)right)->key.hash;
    return (a > b) - (a < b);
}

static inline void sort_by_hash(struct op **ops, uint32_t count) {
    if (count > FEW_OPS) {
        qsort(ops, count, sizeof *ops, by_hash);
        return;
    }
    for (uint32_t i = 1; i < count; i++) {
        struct op *op = ops[i];
        uint32_t at = i;
        for (; at > 0 && ops[at - 1]->key.hash > op->key.hash; at--)
            ops[at] = ops[at - 1];
        ops[at] = op;
    }
}

/* An op that has read its key knows the entry, unless that has been given to another key since.
 * It looks before it latches too, as this same transaction may have latched that other key. */
static inline enum status latch_op(struct board *board, struct op *op, bool create,
                                   struct obstacle *obstacle) {
    if (op->ref.incarnation & 1 &&
        LOAD(board->entries[op->ref.index].incarnation, acquire) == op->ref.incarnation) {
        struct entry *entry = &board->entries[op->ref.index];
        TRY(latch(board, entry, obstacle));
        if (LOAD(entry->incarnation, acquire) == op->ref.incarnation)
            return BOARD_OK;
        unlatch(board, entry);
    }
    return latch_key(board, op->key, create, &op->ref, obstacle);
}

/* All or none. Everyone goes in the same order, so that two transactions do not keep colliding. */
enum status latch_keys(struct board *board, struct txn *txn, bool create,
                       struct obstacle *obstacle) {
    sort_by_hash(txn->ops, txn->count);
    for (uint32_t i = 0; i < txn->count; i++) {
        struct op *op = txn->ops[i];
        enum status status = latch_op(board, op, create, obstacle);
        if (status != BOARD_OK && status != BOARD_ABSENT) {
            obstacle->key = op->key;
            board_thaw(board, &(struct txn){.ops = txn->ops, .count = i});
            return status;
        }
    }
    return BOARD_OK;
}

enum status board_freeze(struct board *board, struct txn *txn, struct obstacle *obstacle) {
    TRY(joined(board));
    return latch_keys(board, txn, false, obstacle);
}

/* Whoever is woken for one key is likely to want the others, so their latches go first. */
void board_thaw(struct board *board, struct txn *txn) {
    struct sleepers sleepers[FEW_OPS];
    for (uint32_t i = 0; i < txn->count;) {
        uint32_t dropped = 0;
        for (; i < txn->count && dropped < FEW_OPS; i++)
            if (txn->ops[i]->ref.index != NO_ENTRY)
                drop_latch(board, &board->entries[txn->ops[i]->ref.index], &sleepers[dropped++]);
        for (uint32_t each = 0; each < dropped; each++)
            wake(board, &sleepers[each]);
    }
}

/* Yields to a holder who has merely lost its core: with many writers there is nearly always one. */
enum status latch_all(struct board *board, uint32_t count, struct obstacle *obstacle) {
    for (uint32_t index = 0, yields = 0; index < count;) {
        if (latch(board, &board->entries[index], obstacle) == BOARD_OK) {
            index++;
        } else if (yields++ < FREEZE_YIELDS) {
            sched_yield();
        } else {
            board_thaw_all(board, index);
            return BOARD_BUSY;
        }
    }
    return BOARD_OK;
}

/* The space lock keeps the set of keys still until all are latched. Later keys are of a later
 * instant. */
enum status board_freeze_all(struct board *board, uint32_t *count, struct obstacle *obstacle) {
    TRY(joined(board));
    TRY(space_lock(board, obstacle));
    *count = LOAD(board->header->entries_used, relaxed);
    enum status status = latch_all(board, *count, obstacle);
    space_unlock(board);
    return status;
}

void board_thaw_all(struct board *board, uint32_t count) {
    for (uint32_t index = 0; index < count; index++)
        unlatch(board, &board->entries[index]);
}
