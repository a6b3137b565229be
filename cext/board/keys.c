/* The key index: a chained hash table that is read with no lock and changed under the space lock.
 *
 * Invariant: a key exists when its entry is both in use and in its bucket's chain. A reader can be
 *            led astray only by a removal, so it trusts a miss only if its bucket's word is
 *            unchanged.
 * Commit:    the store that links or unlinks the entry.
 * Death:     an entry that is in use or linked, but not both. keys_rebuild frees it.
 *
 * Deleting a key only writes a tombstone. The entry stays, for watchers, until tidy.c ends it. */
#include "internal.h"

#define ONE_REMOVAL (UINT64_C(1) << 32)
#define FULL_SWEEPS_APART_NS INT64_C(1000000000)

enum { PAGE_ENTRIES = 4096 / sizeof(struct entry), SWEEP_LEAST = 256 };

static inline uint64_t mix(uint64_t hash, uint64_t word) {
    __uint128_t product = (__uint128_t)(hash ^ word) * UINT64_C(0x9e3779b97f4a7c15);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

struct key board_key(struct board *board, const char *text, uint32_t length) {
    uint64_t hash = mix(board->header->epoch, length), word = 0;
    if (length < 8) {
        for (uint32_t i = 0; i < length; i++)
            word = word << 8 | (uint8_t)text[i];
    } else {
        for (uint32_t i = 0; i + 8 < length; i += 8) {
            memcpy(&word, text + i, 8);
            hash = mix(hash, word);
        }
        memcpy(&word, text + length - 8, 8);
    }
    return (struct key){text, length, (uint32_t)mix(hash, word)};
}

struct key_ref board_find(struct board *board, struct key key) {
    if (key.text == NULL)
        return (struct key_ref){CONTRACTS_ENTRY, 0};
    _Atomic uint64_t *bucket = bucket_of(board, key.hash);
    for (;;) {
        /* Pairs with the release in key_create, so that the entry is seen whole. */
        uint64_t word = LOAD(*bucket, acquire);
        uint32_t index = (uint32_t)word;
        for (; index != 0 && LOAD(*bucket, acquire) == word;) {
            struct entry *entry = &board->entries[index];
            uint64_t incarnation = LOAD(entry->incarnation, acquire);
            if (LOAD(entry->hash, relaxed) == key.hash && entry->key_length == key.length &&
                memcmp(entry->key, key.text, key.length) == 0 && incarnation & 1) {
                FENCE(acquire);
                /* The bucket's word shows that this is not a new entry, yet to be linked. */
                if (LOAD(entry->incarnation, relaxed) == incarnation &&
                    LOAD(*bucket, relaxed) == word)
                    return (struct key_ref){index, incarnation};
            }
            STEP("find.passed");
            index = LOAD(entry->next, acquire);
        }
        if (LOAD(*bucket, acquire) == word)
            return (struct key_ref){NO_ENTRY, 0};
    }
}

bool board_list(struct board *board, uint32_t index, struct listing *listing) {
    struct entry *entry = &board->entries[index];
    listing->ref = (struct key_ref){index, LOAD(entry->incarnation, acquire)};
    listing->base_version = entry->base_version;
    listing->created_at = entry->created_at;
    listing->length = entry->key_length;
    memcpy(listing->text, entry->key, KEY_MAX);
    FENCE(acquire); /* Pairs with the release fence in initialise. */
    return listing->ref.incarnation & 1 &&
           LOAD(entry->incarnation, relaxed) == listing->ref.incarnation;
}

static void push_free(struct board *board, struct entry *entry) {
    entry->next_free = board->header->free_entries;
    board->header->free_entries = index_of(board, entry);
}

static enum status grow(struct board *board) {
    uint32_t index = LOAD(board->header->entries_used, relaxed);
    if (index > board->header->max_keys)
        return BOARD_NO_KEYS;
    if (index % PAGE_ENTRIES == 0)
        TRY(reserve(board->fd, board->plan.entries_at + index * sizeof(struct entry), 4096));
    STORE(board->header->entries_used, index + 1, release);
    STEP("keys.grown");
    push_free(board, &board->entries[index]);
    return BOARD_OK;
}

/* A sweep visits every entry, so it runs only after creations in proportion to their number. Once
 * the table cannot grow, tidy_feed finds the tombstones, and sweeps are left to record expiries. */
static void sweep_if_due(struct board *board) {
    struct header *header = board->header;
    if (header->creations <= SWEEP_LEAST + header->entries_used / 4)
        return;
    if (header->entries_used > header->max_keys) {
        header->creations = 0;
        if (monotonic_ns() < board->swept_ns + FULL_SWEEPS_APART_NS)
            return;
        board->swept_ns = monotonic_ns();
    }
    tidy_entries(board, FORGET_OLD_KEYS);
}

static enum status find_free(struct board *board) {
    struct header *header = board->header;
    if (!header->free_entries)
        sweep_if_due(board);
    enum status status = header->free_entries ? BOARD_OK : grow(board);
    if (status != BOARD_OK)
        tidy_feed(board);
    if (!header->free_entries)
        tidy_entries(board, SPARE_LATEST_KEYS);
    if (!header->free_entries)
        tidy_entries(board, FORGET_ABSENT_KEYS);
    return header->free_entries ? BOARD_OK : status;
}

static void initialise(struct board *board, struct entry *entry, struct key key) {
    FENCE(release); /* Whoever sees these stores also sees that the last incarnation has ended. */
    memcpy(entry->key, key.text, key.length);
    entry->key_length = (uint8_t)key.length;
    STORE(entry->hash, key.hash, relaxed);
    channels_of_key(key, entry->channels);
    memset(entry->cells, 0, sizeof entry->cells);
    entry->terms = (struct terms){0};
    entry->terms_version = 0;
    entry->base_version = board->header->version_floor;
    entry->created_at = feed_end(board);
    STORE(entry->announced, entry->created_at, relaxed);
    STORE(entry->state, entry->base_version << 1, relaxed);
    STORE(entry->write_held, false, relaxed);
    STORE(entry->lock_waits, 0, relaxed);
}

static enum status insert(struct board *board, struct key key, struct key_ref *ref) {
    TRY(find_free(board));
    struct header *header = board->header;
    struct entry *entry = &board->entries[header->free_entries];
    *ref = (struct key_ref){header->free_entries, LOAD(entry->incarnation, relaxed) + 1};
    header->free_entries = entry->next_free;
    header->creations++;
    STEP("create.taken");
    initialise(board, entry, key);
    _Atomic uint64_t *bucket = bucket_of(board, key.hash);
    uint64_t word = LOAD(*bucket, relaxed);
    STORE(entry->next, (uint32_t)word, release);
    STEP("create.filled");
    STORE(entry->incarnation, ref->incarnation, release);
    STEP("create.in_use");
    STORE(*bucket, (word & -ONE_REMOVAL) | ref->index, release);
    return BOARD_OK;
}

enum status key_create(struct board *board, struct key key, struct key_ref *ref,
                       struct obstacle *obstacle) {
    TRY(space_lock(board, obstacle));
    *ref = board_find(board, key);
    enum status status = ref->index == NO_ENTRY ? insert(board, key, ref) : BOARD_OK;
    space_unlock(board);
    obstacle->needed = sizeof(struct entry);
    return status;
}

/* Unlinks the entry if it is linked. Either way it counts a removal: the dead may owe one. */
static void unlink_entry(struct board *board, struct entry *entry) {
    _Atomic uint64_t *bucket = bucket_of(board, LOAD(entry->hash, relaxed));
    uint64_t word = LOAD(*bucket, relaxed);
    uint32_t index = index_of(board, entry), next = LOAD(entry->next, relaxed);
    uint32_t before = 0, at = (uint32_t)word;
    for (; at != 0 && at != index; at = LOAD(board->entries[at].next, relaxed))
        before = at;
    if (at != 0 && before != 0)
        STORE(board->entries[before].next, next, release);
    else if (at != 0)
        word = (word & -ONE_REMOVAL) | next;
    STEP("forget.unlinked");
    STORE(*bucket, word + ONE_REMOVAL, release);
}

static void end_incarnation(struct entry *entry) {
    STORE(entry->incarnation, LOAD(entry->incarnation, relaxed) + 1, release);
}

/* The caller also holds the entry's latch, and the key is absent. */
void key_forget(struct board *board, struct entry *entry) {
    cells_strip(board, entry);
    if (board->header->version_floor < version_of(entry))
        board->header->version_floor = version_of(entry);
    STEP("forget.stripped");
    end_incarnation(entry);
    STEP("forget.ended");
    unlink_entry(board, entry);
    push_free(board, entry);
}

void keys_rebuild(struct board *board) {
    board->header->free_entries = 0;
    for (uint32_t index = board->header->entries_used - 1; index > CONTRACTS_ENTRY; index--) {
        struct entry *entry = &board->entries[index];
        if (in_use(entry) && board_find(board, key_of(entry)).index == index)
            continue;
        if (in_use(entry))
            end_incarnation(entry);
        STEP("rebuild.entry");
        unlink_entry(board, entry);
        push_free(board, entry);
    }
}
