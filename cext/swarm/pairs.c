/* Sort:   a counting sort puts the points in the order of their buckets.
 * Find:   a job takes consecutive points, and lists their partners in memory of its own.
 * Write:  when the total is known, each job writes its pairs to its own part of the answer.
 * Limit:  if the buckets are so full that the answer might not fit, a first pass only counts. */
#include "pairs.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "carve.h"
#include "cells.h"
#include "pool.h"

#define POINTS_PER_JOB 1024
#define POINTS_PER_THREAD 4000          /* with fewer, starting a thread costs more than it saves */
#define FIRST_ROOM (8 * POINTS_PER_JOB) /* partners; the buffer's pages cost less than malloc's */
#define FEWEST_BUCKETS 1024
#define LOOK_AHEAD 16 /* points, for prefetching */

struct job {
    struct partners found;
    uint64_t output; /* its first place in the answer */
};

struct search {
    struct query query;
    struct kernel kernel;
    struct pool *pool;
    struct cells cells;
    uint32_t job_count;
    struct job *jobs;
    uint32_t (*rooms)[FIRST_ROOM];
    uint32_t *id;     /* by place */
    uint32_t *by_id;  /* each point's bucket */
    uint32_t *counts; /* of partners, by place */
    _Atomic uint64_t counted;
    _Atomic bool failed;
    int64_t *i, *j;
};

uint32_t set_bits[1 << PAIR_BLOCK][PAIR_BLOCK];

__attribute__((constructor)) static void list_set_bits(void) {
    for (uint32_t bits = 0; bits < 1 << PAIR_BLOCK; bits++)
        for (uint32_t left = bits, count = 0; left; left &= left - 1)
            set_bits[bits][count++] = __builtin_ctz(left);
}

bool partners_grow(struct partners *found, size_t more) {
    const size_t room = found->room + found->room / 2 + more;
    uint32_t *places = realloc(found->grown, room * sizeof *places);
    if (!places)
        return false;
    if (!found->grown && found->count)
        memcpy(places, found->places, found->count * sizeof *places);
    found->places = found->grown = places, found->room = room;
    return true;
}

/* If the box fits in the ring, every cell has a bucket to itself. If not, strides near the
 * reciprocal powers of the plastic number spread any line, plane or cluster evenly round it. */
static void choose_strides(struct cells *cells, const struct query *query) {
    const double buckets = cells->mask + 1.0;
    double strides[4] = {1};
    for (uint32_t axis = 0; axis < query->dimensions; axis++) {
        double across = (query->high[axis] - query->low[axis]) * cells->scale[axis];
        strides[axis + 1] = strides[axis] * (ceil(fabs(across)) + (axis == X ? 2 * FINE + 1 : 3));
    }
    if (!(strides[query->dimensions] <= buckets)) {
        strides[Y] = (uint32_t)(buckets * 0.7548776662466927) | 1;
        strides[Z] = (uint32_t)(buckets * 0.5698402909980532) | 1;
    }
    for (uint32_t axis = 0; axis < query->dimensions; axis++)
        cells->stride[axis] = (uint32_t)strides[axis];
}

static struct cells cut_cells(const struct query *query) {
    struct cells cells = {.dimensions = query->dimensions, .mask = FEWEST_BUCKETS - 1};
    while (cells.mask / 2 + 1 < query->count)
        cells.mask = 2 * cells.mask + 1;
    cells.radius_squared = query->radius * query->radius;
    /* The margin covers all rounding: of a cell's number, of a square too small or too large for a
     * double, and of an offset across a seam. */
    cells.sight = cells.radius_squared < INFINITY ? fmax(query->radius * 1.002, 1e-150) : INFINITY;
    for (uint32_t axis = 0; axis < query->dimensions; axis++)
        cells.sight = fmax(cells.sight, query->world[axis] / FAR);
    for (uint32_t axis = 0; axis < query->dimensions; axis++) {
        const double side = query->world[axis];
        const bool narrow = side && side <= 2.01 * cells.sight;
        cells.seam[axis] = narrow ? 0 : side;
        cells.fold[axis] = narrow ? side : INFINITY;
        cells.width[axis] = narrow ? INFINITY : cells.sight / (axis == X ? FINE : 1);
        cells.scale[axis] = 1 / cells.width[axis];
    }
    choose_strides(&cells, query);
    return cells;
}

/* Lays a search out from `*cursor` on, which it moves to the end. It writes to nothing there. */
static struct search lay_out(uintptr_t *cursor, const struct query *query) {
    const size_t places = (size_t)query->count + PAIR_BLOCK;
    struct search search = {.query = *query, .cells = cut_cells(query)};
    search.job_count = (query->count + POINTS_PER_JOB - 1) / POINTS_PER_JOB;
    search.jobs = carve(cursor, search.job_count * sizeof(struct job));
    search.rooms = carve(cursor, search.job_count * sizeof *search.rooms);
    search.id = carve(cursor, places * sizeof(uint32_t));
    /* These share memory: `by_id` is last read before `counts` is first written. */
    search.counts = search.by_id = carve(cursor, places * sizeof(uint32_t));
    search.cells.bucket = carve(cursor, places * sizeof(uint32_t));
    search.cells.start = carve(cursor, (search.cells.mask + (size_t)3) * sizeof(uint32_t));
    for (uint32_t axis = 0; axis < query->dimensions; axis++)
        search.cells.position[axis] = carve(cursor, places * sizeof(double));
    return search;
}

size_t search_bytes(const struct query *query) {
    uintptr_t cursor = sizeof(struct search);
    lay_out(&cursor, query);
    return cursor + 2 * CACHE_LINE;
}

struct search *search_create(void *buffer, const struct query *query, const struct kernel *kernel) {
    uintptr_t cursor = (uintptr_t)buffer;
    struct search *search = carve(&cursor, sizeof *search);
    *search = lay_out(&cursor, query);
    search->kernel = *kernel;
    for (uint32_t job = 0; job < search->job_count; job++)
        search->jobs[job] = (struct job){
            .found = {.places = search->rooms[job], .room = FIRST_ROOM, .counts = search->counts}};
    for (uint32_t axis = 0; axis < query->dimensions; axis++)
        memset(search->cells.position[axis] + query->count, 0, PAIR_BLOCK * sizeof(double));
    const uint32_t useful = query->count / POINTS_PER_THREAD + 1;
    search->pool = pool_create(query->threads < useful ? query->threads : useful);
    return search->pool ? search : NULL;
}

void search_destroy(struct search *search) {
    if (!search)
        return;
    pool_destroy(search->pool);
    for (uint32_t job = 0; job < search->job_count; job++)
        free(search->jobs[job].found.grown);
}

static struct stretch share_of(const struct search *search, uint32_t job) {
    const uint32_t first = job * POINTS_PER_JOB, count = search->query.count;
    return (struct stretch){first, count - first < POINTS_PER_JOB ? count : first + POINTS_PER_JOB};
}

static const double *point(const struct search *search, size_t id) {
    return search->query.points + id * search->query.dimensions;
}

static void bucket_job(void *argument, uint32_t job, uint32_t worker) {
    const struct search *search = argument;
    const struct cells cells = search->cells;
    const struct stretch ids = share_of(search, job);
    (void)worker;
    for (size_t id = ids.first; id < ids.end; id++)
        search->by_id[id] = bucket_of(&cells, point(search, id));
}

/* Returns a bound on the number of pairs: a window holds no more than its fullest buckets would. */
static double sort_ids(const struct search *search) {
    const size_t count = search->query.count, buckets = search->cells.mask + (size_t)1;
    const uint32_t *bucket = search->by_id;
    uint32_t *start = search->cells.start, *id = search->id, total = 0;
    uint64_t crowding = 0;
    memset(start, 0, (buckets + 1) * sizeof *start);
    for (size_t point = 0; point < count; point++)
        crowding += 2 * start[bucket[point] + 1]++ + 1; /* adds up the squares of the counts */
    for (size_t next = 1; next <= buckets; next++) {
        const uint32_t held = start[next];
        start[next] = total;
        total += held;
    }
    for (size_t point = 0; point < count; point++)
        id[start[bucket[point] + 1]++] = point;
    return (double)crowding * MAX_SIDES * (2 * FINE + 1);
}

static void gather_job(void *argument, uint32_t job, uint32_t worker) {
    const struct search *search = argument;
    const struct stretch places = share_of(search, job);
    (void)worker;
    for (size_t place = places.first; place < places.end; place++) {
        const uint32_t id = search->id[place];
        if (place + LOOK_AHEAD < places.end)
            __builtin_prefetch(point(search, search->id[place + LOOK_AHEAD]));
        search->cells.bucket[place] = search->by_id[id];
        for (uint32_t axis = 0; axis < search->query.dimensions; axis++)
            search->cells.position[axis][place] = point(search, id)[axis];
    }
}

static void count_job(void *argument, uint32_t job, uint32_t worker) {
    struct search *search = argument;
    const struct stretch places = share_of(search, job);
    struct partners found = {.counts = search->counts};
    uint64_t total = 0;
    (void)worker;
    for (uint32_t place = places.first;
         place < places.end && search->counted + total <= search->query.limit; place++) {
        if (!search->kernel.find_partners(&search->cells, (struct stretch){place, place + 1},
                                          &found))
            search->failed = true;
        total += found.count;
        found.count = 0;
    }
    search->counted += total;
    free(found.grown);
}

static void find_job(void *argument, uint32_t job, uint32_t worker) {
    struct search *search = argument;
    struct partners found = search->jobs[job].found; /* a copy, off the next job's cache line */
    (void)worker;
    if (!search->kernel.find_partners(&search->cells, share_of(search, job), &found))
        search->failed = true;
    search->jobs[job].found = found;
}

int64_t search_run(struct search *search) {
    pool_run(search->pool, bucket_job, search, search->job_count);
    const double most = sort_ids(search);
    pool_run(search->pool, gather_job, search, search->job_count);
    if (most > search->query.limit)
        pool_run(search->pool, count_job, search, search->job_count);
    if (search->counted > search->query.limit)
        return TOO_MANY_PAIRS;
    pool_run(search->pool, find_job, search, search->job_count);
    uint64_t total = 0;
    for (uint32_t job = 0; job < search->job_count; job++) {
        search->jobs[job].output = total;
        total += search->jobs[job].found.count;
    }
    return search->failed                ? NO_MEMORY
           : total > search->query.limit ? TOO_MANY_PAIRS
                                         : (int64_t)total;
}

/* Loops over each point's few partners would be mispredicted. So this marks in `i` where each
 * point's partners begin, and then makes one pass over all of them. */
static void write_job(void *argument, uint32_t index, uint32_t worker) {
    const struct search *search = argument;
    const struct job *job = &search->jobs[index];
    const struct stretch places = share_of(search, index);
    const size_t count = job->found.count;
    const uint32_t *id = search->id, *partner = job->found.places;
    int64_t *i = search->i + job->output, *j = search->j + job->output, owner = 0;
    (void)worker;
    memset(i, 0, count * sizeof *i);
    for (size_t place = places.first, pair = 0; pair < count; pair += search->counts[place++])
        i[pair] = place;
    for (size_t pair = 0; pair < count; pair++) {
        owner = i[pair] > owner ? i[pair] : owner;
        const uint32_t a = id[owner], b = id[partner[pair]], lower = a < b ? a : b;
        i[pair] = lower;
        j[pair] = a ^ b ^ lower;
    }
}

void search_write(struct search *search, int64_t *i, int64_t *j) {
    search->i = i, search->j = j;
    pool_run(search->pool, write_job, search, search->job_count);
}
