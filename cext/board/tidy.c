/* Takes back what expiry, deletion and death have left. Whoever needs room runs it, under the space
 * lock; it passes over any key whose latch a living process holds. */
#include "internal.h"

/* A tombstone is kept for a lap of the feed: a watcher that has not seen it by then has overrun. */
static bool may_forget(struct board *board, struct entry *entry, enum urgency urgency,
                       uint64_t feed_now) {
    if (urgency == FORGET_OLD_KEYS)
        return LOAD(entry->announced, relaxed) + (UINT64_C(1) << board->plan.feed_bits) <
                   feed_now &&
               !LOAD(entry->write_held, relaxed);
    /* To forget even one key that a watcher has yet to pass would make it look at every key. */
    enum { LATEST_WRITES = 64 };
    if (urgency == SPARE_LATEST_KEYS)
        return LOAD(entry->announced, relaxed) + LATEST_WRITES < feed_now;
    return urgency == FORGET_ABSENT_KEYS;
}

/* Returns whether the key is present. */
static bool tidy_entry(struct board *board, struct entry *entry, struct moment *moment,
                       enum urgency urgency, uint64_t feed_now) {
    struct key_ref ref = {index_of(board, entry), LOAD(entry->incarnation, relaxed)};
    struct reading seen;
    bool present = board_read(board, ref, moment, false, &seen) == BOARD_OK;
    bool has_work = board_is_latched(board, ref.index) ||
                    (!present && seen.cell.kind == CELL_SET) ||
                    (!present && may_forget(board, entry, urgency, feed_now));
    if (!has_work || latch(board, entry, NULL) != BOARD_OK)
        return present;
    present = cells_settle(board, entry, moment);
    if (!present && may_forget(board, entry, urgency, feed_now) && !locks_are_held(board, entry))
        key_forget(board, entry);
    unlatch(board, entry);
    return present;
}

/* A sweep's time goes in cache misses: one for an entry's state, and then one for its cell. */
static void prefetch_below(struct board *board, uint32_t index) {
    enum { AHEAD = 12 };
    if (index <= 2 * AHEAD)
        return;
    struct entry *entry = &board->entries[index - AHEAD];
    __builtin_prefetch(entry - AHEAD);
    __builtin_prefetch(&entry->cells[version_of(entry) & 1]);
}

void tidy_entries(struct board *board, enum urgency urgency) {
    struct moment moment = {0};
    uint64_t feed_now = feed_end(board);
    int32_t present = 0;
    for (uint32_t index = board->header->entries_used - 1; index > CONTRACTS_ENTRY; index--) {
        prefetch_below(board, index);
        if (in_use(&board->entries[index]))
            present += tidy_entry(board, &board->entries[index], &moment, urgency, feed_now);
    }
    board->header->key_count = present;
    if (urgency != KEEP_KEYS)
        board->header->creations = 0;
}

/* Frees the entry of the oldest deletion that the feed still names, unless that is a recent one.
 * On a nearly full board each sweep would free only a few entries, and visit them all. */
void tidy_feed(struct board *board) {
    enum { RECENT_WRITES = 1024 };
    struct header *header = board->header;
    struct moment moment = {0};
    uint64_t feed_now = feed_end(board), lap = UINT64_C(1) << board->plan.feed_bits;
    if (header->tidied + lap < feed_now)
        header->tidied = feed_now - lap;
    for (; !header->free_entries && header->tidied + RECENT_WRITES < feed_now; header->tidied++) {
        uint32_t index;
        if (feed_item(board, header->tidied, &index) != BOARD_OK || index == CONTRACTS_ENTRY)
            continue;
        struct entry *entry = &board->entries[index];
        if (in_use(entry) && LOAD(entry->announced, relaxed) == header->tidied)
            tidy_entry(board, entry, &moment, SPARE_LATEST_KEYS, feed_now);
    }
}

/* A block that a dead process had in hand is on the retired stack, in a cell of the entry that it
 * names, or lost. Rule out the first two. */
static void free_if_lost(struct board *board, heap_ref ref, participant dead) {
    struct block *block = board_block(board, ref);
    heap_gather_retired(board);
    struct entry *entry = &board->entries[LOAD(block->entry, relaxed)];
    if (block->state != BLOCK_USED || latch(board, entry, NULL) != BOARD_OK)
        return;
    if (LOAD(block->holder, acquire) == dead)
        heap_condemn(board, ref);
    unlatch(board, entry);
}

void tidy_heap(struct board *board) {
    struct moment moment = {0};
    for (heap_ref ref = 1; ref < board->header->heap_end; ref += board_block(board, ref)->units) {
        struct block *block = board_block(board, ref);
        participant holder = LOAD(block->holder, acquire);
        if (block->state == BLOCK_USED && holder && !alive_at(board, &moment, holder))
            free_if_lost(board, ref, holder);
    }
    heap_collect(board);
}

void board_tidy(struct board *board, bool thorough) {
    if (joined(board) != BOARD_OK || space_lock(board, &(struct obstacle){0}) != BOARD_OK)
        return;
    if (thorough) {
        tidy_entries(board, KEEP_KEYS);
        tidy_heap(board);
    } else {
        heap_collect(board);
    }
    space_unlock(board);
}
