/* The heap: blocks end to end, with segregated free lists, under the space lock.
 *
 * Invariant: stepping by `units` from the first block reaches `heap_end`. Each split, merge and
 *            growth changes that chain with one store.
 * Death:     the lists and back links are derived from the chain, and heap_rebuild makes them anew.
 *
 * Freeing never waits: a writer pushes the block onto the `retired` stack, and the next allocation
 * frees it, or keeps it in limbo while a view pins it. */
#include "internal.h"

#include <sys/mman.h>
#include <unistd.h>

enum { LOOK_AHEAD = 8, GROWTH_LEAST = (1 << 20) / HEAP_UNIT };

/* Four bins to each power of two. */
uint32_t heap_bin(uint32_t units) {
    if (units < 4)
        return units;
    uint32_t power = 31 - (uint32_t)__builtin_clz(units);
    return (power - 1) * 4 + (units >> (power - 2) & 3);
}

static void bin_add(struct board *board, heap_ref ref) {
    struct header *header = board->header;
    struct block *block = board_block(board, ref);
    uint32_t bin = heap_bin(block->units);
    board_block(board, ref + block->units)->previous_units = block->units;
    block->previous = 0;
    block->next = header->bins[bin];
    if (block->next)
        board_block(board, block->next)->previous = ref;
    STEP("heap.binning");
    header->bins[bin] = ref;
    header->bins_filled[bin / 64] |= UINT64_C(1) << bin % 64;
}

static void bin_remove(struct board *board, heap_ref ref) {
    struct header *header = board->header;
    struct block *block = board_block(board, ref);
    uint32_t bin = heap_bin(block->units);
    *(block->previous ? &board_block(board, block->previous)->next : &header->bins[bin]) =
        block->next;
    STEP("heap.unbinning");
    if (block->next)
        board_block(board, block->next)->previous = block->previous;
    if (!header->bins[bin])
        header->bins_filled[bin / 64] &= ~(UINT64_C(1) << bin % 64);
}

static bool is_free(struct board *board, heap_ref ref) {
    return ref < LOAD(board->header->heap_end, relaxed) &&
           board_block(board, ref)->state == BLOCK_FREE;
}

/* Bins a free block, as one with its free neighbours. */
static void merge(struct board *board, heap_ref ref) {
    struct block *block = board_block(board, ref);
    if (is_free(board, ref + block->units)) {
        bin_remove(board, ref + block->units);
        block->units += board_block(board, ref + block->units)->units;
        STEP("heap.merged_next");
    }
    if (block->previous_units && is_free(board, ref - block->previous_units)) {
        ref -= block->previous_units;
        bin_remove(board, ref);
        board_block(board, ref)->units += block->units;
        STEP("heap.merged_previous");
    }
    bin_add(board, ref);
}

static void count_used(struct header *header, uint32_t units) {
    STORE(header->units_used, LOAD(header->units_used, relaxed) + units, relaxed);
}

void heap_retire(struct board *board, heap_ref ref) {
    heap_ref top = LOAD(board->header->retired, relaxed);
    do {
        board_block(board, ref)->next = top;
        STEP("retire.linked");
        /* Pairs with the loads in take_retired. */
    } while (!atomic_compare_exchange_weak(&board->header->retired, &top, ref));
    STEP("retire.pushed");
}

/* Marks the stack's blocks before it takes them off, so that a death here loses none. */
static heap_ref take_retired(struct board *board) {
    heap_ref top = LOAD(board->header->retired, acquire), marked = 0;
    while (top) {
        for (heap_ref ref = top; ref != marked; ref = board_block(board, ref)->next)
            board_block(board, ref)->state = BLOCK_RETIRED;
        marked = top;
        STEP("collect.marked");
        if (atomic_compare_exchange_strong(&board->header->retired, &top, 0))
            break;
    }
    STEP("collect.taken");
    return top;
}

void heap_condemn(struct board *board, heap_ref ref) {
    board_block(board, ref)->state = BLOCK_RETIRED;
    board_block(board, ref)->next = board->header->limbo;
    STEP("collect.condemned");
    board->header->limbo = ref;
}

static void free_unpinned(struct board *board, heap_ref list) {
    for (heap_ref ref = list, next; ref; ref = next) {
        struct block *block = board_block(board, ref);
        next = block->next;
        if (block->use == USE_VALUE && is_pinned(board, ref)) {
            heap_condemn(board, ref);
            continue;
        }
        block->state = BLOCK_FREE;
        STEP("collect.freed");
        count_used(board->header, -block->units);
        merge(board, ref);
    }
}

/* Moves the stack to limbo. It frees nothing, so a walk of the chain can go on. */
void heap_gather_retired(struct board *board) {
    for (heap_ref ref = take_retired(board), next; ref; ref = next) {
        next = board_block(board, ref)->next;
        heap_condemn(board, ref);
    }
}

void heap_collect(struct board *board) {
    heap_gather_retired(board);
    heap_ref limbo = board->header->limbo;
    board->header->limbo = 0;
    free_unpinned(board, limbo);
}

static heap_ref first_fit(struct board *board, uint32_t units, uint32_t tries) {
    heap_ref ref = board->header->bins[heap_bin(units)];
    for (; ref && tries--; ref = board_block(board, ref)->next)
        if (board_block(board, ref)->units >= units)
            return ref;
    return 0;
}

static heap_ref find_fit(struct board *board, uint32_t units) {
    heap_ref ref = first_fit(board, units, LOOK_AHEAD);
    for (uint32_t bin = heap_bin(units) + 1; !ref && bin < HEAP_BINS; bin = (bin / 64 + 1) * 64) {
        uint64_t filled = board->header->bins_filled[bin / 64] >> bin % 64;
        if (filled)
            ref = board->header->bins[bin + (uint32_t)__builtin_ctzll(filled)];
    }
    return ref;
}

static enum status extend(struct board *board, uint32_t units) {
    heap_ref end = LOAD(board->header->heap_end, relaxed);
    TRY(reserve(board->fd, board->plan.heap_at + (uint64_t)end * HEAP_UNIT,
                (uint64_t)units * HEAP_UNIT));
    board_block(board, end)->units = units;
    board_block(board, end)->state = BLOCK_FREE;
    STEP("heap.reserved");
    STORE(board->header->heap_end, end + units, release);
    STEP("heap.extended");
    merge(board, end);
    return BOARD_OK;
}

/* Grows by an eighth or more, which pays for the tidying that comes before it. */
static enum status grow(struct board *board, uint32_t units) {
    heap_ref end = LOAD(board->header->heap_end, relaxed);
    uint32_t last = board_block(board, end)->previous_units, room = board->plan.heap_limit - end;
    if (last && is_free(board, end - last))
        units -= last;
    if (units > room)
        return BOARD_NO_MEMORY;
    uint32_t ample = end / 8 > GROWTH_LEAST ? end / 8 : GROWTH_LEAST;
    if (ample > room)
        ample = room;
    return ample > units && extend(board, ample) == BOARD_OK ? BOARD_OK : extend(board, units);
}

static heap_ref any_fit(struct board *board, uint32_t units) {
    heap_ref ref = find_fit(board, units);
    return ref ? ref : first_fit(board, units, UINT32_MAX);
}

/* Tries each source of memory in turn, the cheapest first. */
static enum status find_room(struct board *board, uint32_t units, heap_ref *ref) {
    free_unpinned(board, take_retired(board));
    if ((*ref = find_fit(board, units)))
        return BOARD_OK;
    heap_collect(board);
    if ((*ref = any_fit(board, units)))
        return BOARD_OK;
    tidy_entries(board, FORGET_OLD_KEYS);
    tidy_heap(board);
    if ((*ref = any_fit(board, units)))
        return BOARD_OK;
    enum status status = grow(board, units);
    if (status != BOARD_OK) {
        tidy_entries(board, FORGET_ABSENT_KEYS);
        heap_collect(board);
        if (!any_fit(board, units))
            status = grow(board, units);
    }
    return (*ref = any_fit(board, units)) ? BOARD_OK : status;
}

static void take(struct board *board, heap_ref ref, uint32_t units, enum block_use use) {
    struct block *block = board_block(board, ref);
    bin_remove(board, ref);
    if (block->units > units) {
        struct block *rest = board_block(board, ref + units);
        rest->units = block->units - units;
        rest->previous_units = units;
        rest->state = BLOCK_FREE;
        STEP("heap.splitting");
        block->units = units;
        STEP("heap.split");
        bin_add(board, ref + units);
    }
    block->use = (uint8_t)use;
    STORE(block->entry, CONTRACTS_ENTRY, relaxed);
    STORE(block->holder, self(board), relaxed);
    STEP("heap.taking");
    block->state = BLOCK_USED;
    count_used(board->header, units);
    /* Whoever still copies from the block's last use, and sees new bytes, sees that it ended. */
    FENCE(release);
}

enum status heap_allocate(struct board *board, uint32_t length, enum block_use use, heap_ref *ref,
                          struct obstacle *obstacle) {
    uint32_t units = (uint32_t)((length + sizeof(struct block) + HEAP_UNIT - 1) / HEAP_UNIT);
    obstacle->needed = length;
    if (units >= board->plan.heap_limit)
        return BOARD_NO_MEMORY;
    TRY(space_lock(board, obstacle));
    enum status status = find_room(board, units, ref);
    if (status == BOARD_OK)
        take(board, *ref, units, use);
    space_unlock(board);
    return status;
}

enum status board_allocate(struct board *board, uint32_t length, heap_ref *ref,
                           struct obstacle *obstacle) {
    TRY(joined(board));
    return heap_allocate(board, length, USE_VALUE, ref, obstacle);
}

void board_trim(struct board *board) {
    if (joined(board) != BOARD_OK || space_lock(board, &(struct obstacle){0}) != BOARD_OK)
        return;
    tidy_entries(board, KEEP_KEYS);
    tidy_heap(board);
    heap_collect(board);
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    heap_ref end = LOAD(board->header->heap_end, relaxed);
    for (heap_ref ref = 1; ref < end; ref += board_block(board, ref)->units) {
        struct block *block = board_block(board, ref);
        uintptr_t from = ((uintptr_t)(block + 1) + page - 1) / page * page;
        uintptr_t to = (uintptr_t)board_block(board, ref + block->units) / page * page;
        if (block->state == BLOCK_FREE && from < to)
            madvise((void *)from, to - from, MADV_REMOVE);
    }
    space_unlock(board);
}

void heap_rebuild(struct board *board) {
    struct header *header = board->header;
    take_retired(board);
    memset(header->bins, 0, sizeof header->bins);
    memset(header->bins_filled, 0, sizeof header->bins_filled);
    header->limbo = header->units_used = 0;
    STEP("rebuild.emptied");
    for (heap_ref ref = 1; ref < header->heap_end; ref += board_block(board, ref)->units) {
        struct block *block = board_block(board, ref);
        if (block->state == BLOCK_FREE) {
            while (is_free(board, ref + block->units))
                block->units += board_block(board, ref + block->units)->units;
            bin_add(board, ref);
            continue;
        }
        board_block(board, ref + block->units)->previous_units = block->units;
        count_used(header, block->units);
        if (block->state == BLOCK_RETIRED)
            heap_condemn(board, ref);
    }
}
