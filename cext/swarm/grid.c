/* Rows:    belts of the world, each taller than the radius and than a frame's move. A frame holds
 *          them one after another, as they were before its agents moved. In three dimensions the
 *          world is cut along Z too, into layers of rows.
 * Plan:    the last step counted who left each row, so every row's place in the next frame is known
 *          before any is sorted.
 * Bands:   a job moves consecutive rows. It sorts each into one of its worker's three slots just
 *          before it is needed, so a frame passes through main memory once. The rows beside a band
 *          are sorted by both jobs that need them, and jobs share nothing that they write.
 * Store:   a row too long for a slot is sorted beforehand, once, into memory that all can read. So
 *          is every row of a frame whose order is unknown, and every row in three dimensions,
 *          where a row is needed again a whole layer later. */
#include "grid.h"

#include <math.h>
#include <string.h>

#include "carve.h"
#include "pool.h"

#define AGENTS_PER_THREAD 1500 /* with fewer, handing out the work costs more than it saves */
#define SMALLEST_BAND 1000     /* agents */
#define NO_ROW UINT32_MAX

/* The steps along Y and Z from a row to each of its sides. Two dimensions have the first three. */
static const int STEPS[MAX_SIDES][2] = {{0, 0},   {-1, 0}, {1, 0},  {0, -1}, {0, 1},
                                        {-1, -1}, {1, 1},  {1, -1}, {-1, 1}};

/* What became of a row in the last step. */
struct outcome {
    uint32_t went[MAX_SIDES]; /* how many are now in the row on each side; side 0 is its own */
    float top;                /* speed, squared */
};

struct grid {
    struct kernel kernel;
    struct pool *pool;
    uint32_t count, rows, threads, dimensions, sides;
    uint32_t cuts[3]; /* how many belts there are along Y and along Z */
    bool walled;
    uint32_t (*around)[MAX_SIDES]; /* the row on each side of each row, or NO_ROW */
    uint32_t slot_room;            /* agents */
    size_t slot_stride, store_stride;
    uint32_t *slots, *store;
    uint32_t *old_start, *start; /* each row's first place in the two frames, and then their end */
    struct outcome *old_outcomes, *outcomes;
    struct belt *belts;
    uint32_t *bands; /* each one's first row, and then the end of the last */
    const struct step *step;
    bool follows;
};

static uint32_t least(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

/* The side from which the row on `side` sees this one. */
static uint32_t opposite(uint32_t side) {
    return side % 2 ? side + 1 : side - 1;
}

/* As many as fit, but not so many that most are empty. With two, both sides would be one row. */
static uint32_t count_belts(uint32_t count, const struct rules *rules, uint32_t axis) {
    if (axis >= rules->dimensions)
        return 1;
    const double aspect = rules->aspect[axis], other = rules->aspect[Y + Z - axis];
    const double move = (double)rules->v_max * rules->ticks_per_speed[axis];
    const double height = fmax(rules->radius / aspect, move) * 1.0001 + 4;
    /* The belts that would be as tall as agents are apart, were they evenly spread. */
    double even = sqrt(count * aspect);
    if (rules->dimensions == 3)
        even = fmin(cbrt(count * aspect * aspect / other), sqrt(count * aspect / other));
    const double most = fmax(fmin(even, count / 8), 32);
    const double belts = fmin((rules->walled ? 0x1p31 : 0x1p32) / height, most);
    return belts < 3 ? 1 : (uint32_t)belts;
}

/* A column for each field of `struct agents`, and one for the list of strays. */
static size_t row_columns(const struct grid *grid) {
    return 2 * grid->dimensions + 2;
}

/* An odd number of cache lines, so that columns do not compete for the same cache sets. */
static size_t stride_for(size_t places) {
    return (round_up(places + COLUMN_PADDING, 16) / 16 | 1) * 16;
}

/* Lays a grid out from `*cursor` on, which it moves to the end. It writes to nothing there. */
static struct grid lay_out(uintptr_t *cursor, uint32_t count, const struct rules *rules,
                           uint32_t threads) {
    struct grid grid = {
        .count = count,
        .dimensions = rules->dimensions,
        .sides = rules->dimensions == 2 ? 3 : 9,
        .cuts = {1, count_belts(count, rules, Y), count_belts(count, rules, Z)},
        .walled = rules->walled,
    };
    const uint32_t rows = grid.rows = grid.cuts[Y] * grid.cuts[Z];
    const size_t list = (rows + 1) * sizeof(uint32_t),
                 place = row_columns(&grid) * sizeof(uint32_t);
    grid.threads =
        count < AGENTS_PER_THREAD ? 1 : least(least(threads, rows), count / AGENTS_PER_THREAD);
    /* Twice the mean row, unless the slots would then take more than 8 bytes an agent. */
    grid.slot_room = least(2 * (count / rows) + 64, count / (9 * grid.threads) + 64);
    grid.slot_stride = stride_for(grid.slot_room);
    grid.store_stride = stride_for(count + (size_t)rows * 2 * COLUMN_PADDING);
    grid.slots = carve(cursor, 3 * grid.threads * grid.slot_stride * place);
    grid.store = carve(cursor, grid.store_stride * place);
    grid.old_start = carve(cursor, list);
    grid.start = carve(cursor, list);
    grid.bands = carve(cursor, list);
    grid.around = carve(cursor, rows * sizeof *grid.around);
    grid.belts = carve(cursor, rows * sizeof(struct belt));
    grid.old_outcomes = carve(cursor, rows * sizeof(struct outcome));
    grid.outcomes = carve(cursor, rows * sizeof(struct outcome));
    return grid;
}

size_t grid_bytes(uint32_t count, const struct rules *rules, uint32_t threads) {
    uintptr_t cursor = sizeof(struct grid);
    lay_out(&cursor, count, rules, threads);
    return cursor + 2 * CACHE_LINE;
}

static void describe_row(struct grid *grid, uint32_t row) {
    const uint64_t world = 1ull << (32 - grid->walled);
    const int64_t at[3] = {0, row % grid->cuts[Y], row / grid->cuts[Y]};
    for (int axis = Y; axis <= Z; axis++) {
        const uint64_t cuts = grid->cuts[axis], low = round_up(at[axis] * world, cuts) / cuts;
        grid->belts[row].low[axis] = low;
        grid->belts[row].extent[axis] = round_up((at[axis] + 1) * world, cuts) / cuts - low - 1;
    }
    for (uint32_t side = 0; side < grid->sides; side++) {
        uint32_t other = 0;
        bool exists = true;
        for (int axis = Z; axis >= Y; axis--) {
            const int64_t cuts = grid->cuts[axis], to = at[axis] + STEPS[side][axis - Y];
            exists &= (to >= 0 && to < cuts) || (!grid->walled && cuts > 1);
            other = other * cuts + (to + cuts) % cuts;
        }
        grid->around[row][side] = exists ? other : NO_ROW;
    }
}

struct grid *grid_create(void *buffer, uint32_t count, const struct rules *rules, uint32_t threads,
                         const struct kernel *kernel) {
    uintptr_t cursor = (uintptr_t)buffer;
    struct grid *grid = carve(&cursor, sizeof *grid);
    *grid = lay_out(&cursor, count, rules, threads);
    grid->kernel = *kernel;
    for (uint32_t row = 0; row < grid->rows; row++)
        describe_row(grid, row);
    grid->pool = pool_create(grid->threads);
    return grid->pool ? grid : NULL;
}

void grid_destroy(struct grid *grid) {
    if (grid)
        pool_destroy(grid->pool);
}

bool grid_suits(const struct grid *grid, const struct rules *rules) {
    return grid->walled == rules->walled && grid->dimensions == rules->dimensions &&
           grid->cuts[Y] == count_belts(grid->count, rules, Y) &&
           grid->cuts[Z] == count_belts(grid->count, rules, Z);
}

static uint32_t row_of(const struct grid *grid, const struct agents *frame, uint32_t place) {
    uint32_t row = 0;
    for (uint32_t axis = grid->dimensions - 1; axis >= Y; axis--)
        row = row * grid->cuts[axis] +
              ((uint64_t)frame->position[axis][place] * grid->cuts[axis] >> (32 - grid->walled));
    return row;
}

static uint32_t population(const struct grid *grid, uint32_t row) {
    return grid->start[row + 1] - grid->start[row];
}

static bool is_stored(const struct grid *grid, uint32_t row) {
    return !grid->follows || grid->dimensions == 3 || population(grid, row) > grid->slot_room;
}

/* Room for a row and for its strays. */
struct room {
    struct row row;
    uint32_t *strays;
};

static struct room room_at(const struct grid *grid, uint32_t *at, size_t stride, uint32_t row) {
    struct room room = {.row = {.agents.id = at, .count = population(grid, row)},
                        .strays = at + stride};
    for (uint32_t axis = 0; axis < grid->dimensions; axis++) {
        room.row.agents.position[axis] = at + (2 + 2 * axis) * stride;
        room.row.agents.velocity[axis] = (float *)at + (3 + 2 * axis) * stride;
    }
    return room;
}

static struct room room_in_store(const struct grid *grid, uint32_t row) {
    size_t place = round_up(grid->start[row], 16) + (size_t)row * 2 * COLUMN_PADDING;
    return room_at(grid, grid->store + place, grid->store_stride, row);
}

static struct stretch old_row(const struct grid *grid, uint32_t row) {
    return (struct stretch){grid->old_start[row], grid->old_start[row + 1]};
}

/* How many came to a row in the last step, from the one on `side`. */
static uint32_t arrivals(const struct grid *grid, uint32_t row, uint32_t side) {
    const uint32_t other = grid->around[row][side];
    return other == NO_ROW ? 0 : grid->old_outcomes[other].went[opposite(side)];
}

static struct row sort_into(const struct grid *grid, uint32_t row, struct room room) {
    struct intake intake = {.belt = grid->belts[row], .strays = room.strays};
    if (grid->follows) {
        intake.own = old_row(grid, row);
        for (uint32_t side = 1; side < grid->sides; side++)
            if (arrivals(grid, row, side))
                intake.beside[intake.sources++] = old_row(grid, grid->around[row][side]);
    } else {
        intake.known = room.row.count;
    }
    grid->kernel.sort_row(&grid->step->old, &intake, &room.row);
    return room.row;
}

static void store_job(void *argument, uint32_t band, uint32_t worker) {
    const struct grid *grid = argument;
    (void)worker;
    for (uint32_t row = grid->bands[band]; row < grid->bands[band + 1]; row++)
        if (is_stored(grid, row))
            sort_into(grid, row, room_in_store(grid, row));
}

/* A row, sorted. If it was not stored, it lasts until the worker uses that `slot` again. */
static struct row sorted(const struct grid *grid, uint32_t row, uint32_t worker, uint32_t slot) {
    static uint32_t ends[COLUMN_PADDING] = {[0 ... COLUMN_PADDING - 1] = UINT32_MAX};
    if (row == NO_ROW)
        return (struct row){.agents.position[X] = ends};
    if (is_stored(grid, row))
        return room_in_store(grid, row).row;
    uint32_t *at = grid->slots + (3 * worker + slot % 3) * row_columns(grid) * grid->slot_stride;
    return sort_into(grid, row, room_at(grid, at, grid->slot_stride, row));
}

static struct outcome move(const struct grid *grid, uint32_t row, const struct scene *scene) {
    struct outcome outcome = {.top = grid->kernel.move_row(grid->step, scene)};
    const struct stretch places = {grid->start[row], grid->start[row + 1]};
    for (uint32_t side = 0, left = population(grid, row); left && side < grid->sides; side++) {
        const uint32_t other = grid->around[row][side];
        if (other != NO_ROW)
            outcome.went[side] =
                grid->kernel.count_in(&grid->belts[other], &grid->step->next, places);
        left -= outcome.went[side];
    }
    return outcome;
}

static void band_job(void *argument, uint32_t band, uint32_t worker) {
    const struct grid *grid = argument;
    const uint32_t first = grid->bands[band], end = grid->bands[band + 1];
    struct scene scene = {.cramped = grid->cuts[Y] < 6 && grid->cuts[Z] < 6};
    for (uint32_t row = first; row < end; row++) {
        const uint32_t *around = grid->around[row];
        if (row == first || row % grid->cuts[Y] == 0) {
            scene.rows[1] = sorted(grid, around[1], worker, row + 2);
            scene.rows[0] = sorted(grid, row, worker, row);
        } else {
            scene.rows[1] = scene.rows[0];
            scene.rows[0] = scene.rows[2];
        }
        for (uint32_t side = 2; side < grid->sides; side++)
            scene.rows[side] = sorted(grid, around[side], worker, row + 1);
        scene.output = grid->start[row];
        scene.upcoming[0] = grid->old_start[least(row + 2, grid->rows)];
        scene.upcoming[1] = grid->old_start[least(row + 3, grid->rows)];
        grid->outcomes[row] = move(grid, row, &scene);
    }
}

static void plan_from_outcomes(struct grid *grid) {
    for (uint32_t row = 0; row < grid->rows; row++) {
        grid->start[row + 1] = grid->start[row] + grid->old_outcomes[row].went[0];
        for (uint32_t side = 1; side < grid->sides; side++)
            grid->start[row + 1] += arrivals(grid, row, side);
    }
}

/* A counting sort, which lists every agent among the strays of its row. */
static void plan_afresh(struct grid *grid) {
    const struct agents *old = &grid->step->old;
    uint32_t *listed = grid->bands; /* free until the plan is made */
    memset(grid->start, 0, (grid->rows + 1) * sizeof *grid->start);
    memset(listed, 0, grid->rows * sizeof *listed);
    for (uint32_t place = 0; place < grid->count; place++)
        grid->start[row_of(grid, old, place) + 1]++;
    for (uint32_t row = 0; row < grid->rows; row++)
        grid->start[row + 1] += grid->start[row];
    for (uint32_t place = 0; place < grid->count; place++) {
        uint32_t row = row_of(grid, old, place);
        room_in_store(grid, row).strays[listed[row]++] = place;
    }
}

static bool any_is_stored(const struct grid *grid) {
    for (uint32_t row = 0; row < grid->rows; row++)
        if (is_stored(grid, row))
            return true;
    return false;
}

/* Each band takes a share of what is left: few rows are sorted twice, and threads end together. */
static uint32_t cut_bands(struct grid *grid) {
    uint32_t count = grid->bands[0] = 0;
    for (uint32_t row = 0; row < grid->rows; grid->bands[++count] = row) {
        uint32_t first = grid->start[row], left = grid->count - first;
        uint32_t share = grid->threads == 1 ? left : left / (2 * grid->threads) + SMALLEST_BAND;
        do
            row++;
        while (row < grid->rows && grid->start[row + 1] - first <= share);
    }
    return count;
}

float grid_step(struct grid *grid, const struct step *step, bool follows) {
    uint32_t *spare_start = grid->old_start;
    struct outcome *spare_outcomes = grid->old_outcomes;
    grid->old_start = grid->start, grid->start = spare_start;
    grid->old_outcomes = grid->outcomes, grid->outcomes = spare_outcomes;
    grid->step = step, grid->follows = follows;
    if (follows)
        plan_from_outcomes(grid);
    else
        plan_afresh(grid);
    const uint32_t bands = cut_bands(grid);
    if (any_is_stored(grid))
        pool_run(grid->pool, store_job, grid, bands);
    pool_run(grid->pool, band_job, grid, bands);
    float top = 0;
    for (uint32_t row = 0; row < grid->rows; row++)
        top = grid->outcomes[row].top > top ? grid->outcomes[row].top : top;
    return top;
}
