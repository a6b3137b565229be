/* Steps a flock with each kernel that this CPU runs, and holds every frame and the search for pairs
 * against all pairs in double precision. It needs no Python, so it can be built for another
 * architecture. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "grid.h"
#include "pairs.h"

#define AGENTS 3100 /* enough for two threads */
#define FRAMES 3
#define RADIUS 1.2e8
#define POINTS 700
#define PLACES (AGENTS + COLUMN_PADDING)
#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

struct frame {
    uint32_t x[PLACES], y[PLACES], z[PLACES], id[PLACES], neighbours[PLACES];
    float vx[PLACES], vy[PLACES], vz[PLACES];
};

struct vector {
    double x, y, z;
};

static struct rules rules = {
    .radius = RADIUS,
    .separation_radius = 0.4 * RADIUS,
    .coincident = 1,
    .separation = 1.8,
    .alignment = 0.9,
    .cohesion = 0.7,
    .v_max = 12,
    .a_max = 36,
    .dt = 0.25,
    .speed_kept = 1,
    .ticks_per_speed = {1e6, 1e6, 1e6},
    .aspect = {1, 1, 1},
};

static struct vector add(struct vector a, struct vector b, double times) {
    return (struct vector){a.x + b.x * times, a.y + b.y * times, a.z + b.z * times};
}

static struct vector scaled(struct vector v, double times) {
    return add((struct vector){0}, v, times);
}

static double length(struct vector v) {
    return sqrt(v.x * v.x + v.y * v.y + v.z * v.z);
}

static struct vector velocity_of(const struct frame *frame, int place) {
    return (struct vector){frame->vx[place], frame->vy[place], frame->vz[place]};
}

static struct vector limited(struct vector v, double most) {
    return scaled(v, fmin(1, most / length(v)));
}

/* Returns the agent's number of neighbours, or -1 if rounding could change who they are.
 * This is the judge and not the subject, so the sanitizers are spared its loop over all pairs. */
__attribute__((no_sanitize("address", "undefined"))) static int
expect(const struct frame *old, int agent, struct vector *velocity) {
    struct vector v = velocity_of(old, agent), push = {0}, pull = {0}, lag = {0}, a = {0};
    int near = 0, close = 0;
    for (int other = 0; other < AGENTS; other++) {
        int32_t dx = old->x[other] - old->x[agent], dy = old->y[other] - old->y[agent];
        if (other == agent || llabs(dx) > 2 * (int)RADIUS || llabs(dy) > 2 * (int)RADIUS)
            continue;
        struct vector d = {dx, dy, (int32_t)(old->z[other] - old->z[agent])};
        double distance = length(d);
        if (fabs(distance - rules.radius) < 200 || fabs(distance - rules.separation_radius) < 200)
            return -1;
        if (distance < rules.separation_radius)
            close++, push = add(push, d, -1 / (distance * distance));
        if (distance < rules.radius) {
            near++, pull = add(pull, d, 1);
            lag = add(lag, add(velocity_of(old, other), v, -1), 1);
        }
    }
    push = scaled(push, rules.v_max * rules.separation_radius / fmax(close, 1));
    pull = scaled(pull, rules.v_max / rules.radius / fmax(near, 1));
    a = add(a, limited(push, rules.v_max), rules.separation);
    a = add(a, limited(scaled(lag, 1 / fmax(near, 1)), rules.v_max), rules.alignment);
    a = add(a, limited(pull, rules.v_max), rules.cohesion);
    *velocity = limited(add(v, limited(a, rules.a_max), rules.dt), rules.v_max);
    return near;
}

static void compare(const struct frame *old, const struct frame *next) {
    int place_of[AGENTS], judged = 0;
    for (int place = 0; place < AGENTS; place++)
        place_of[old->id[place]] = place;
    for (int place = 0; place < AGENTS; place++) {
        struct vector v;
        int was = place_of[next->id[place]];
        REQUIRE(was >= 0);
        place_of[next->id[place]] = -1;
        int near = expect(old, was, &v);
        if (near < 0)
            continue;
        judged++;
        REQUIRE(next->neighbours[place] == (uint32_t)near);
        REQUIRE(length(add(velocity_of(next, place), v, -1)) < 1e-3);
        struct vector moved = {(int32_t)(next->x[place] - old->x[was]),
                               (int32_t)(next->y[place] - old->y[was]),
                               (int32_t)(next->z[place] - old->z[was])};
        moved = add(moved, v, -rules.ticks_per_speed[X]);
        REQUIRE(length(moved) < 1e-3 * rules.ticks_per_speed[X]);
    }
    REQUIRE(judged > 0.99 * AGENTS);
}

static struct agents columns(struct frame *frame) {
    return (struct agents){
        {frame->x, frame->y, frame->z}, {frame->vx, frame->vy, frame->vz}, frame->id};
}

static void flock(const struct kernel *kernel, uint32_t dimensions) {
    static struct frame frames[2];
    memset(frames, 0, sizeof frames);
    rules.dimensions = dimensions;
    for (int agent = 0; agent < AGENTS; agent++) {
        frames->x[agent] = mrand48(), frames->y[agent] = mrand48(), frames->id[agent] = agent;
        frames->vx[agent] = 16 * drand48() - 8, frames->vy[agent] = 16 * drand48() - 8;
        if (dimensions == 3)
            frames->z[agent] = mrand48() / 8, frames->vz[agent] = 16 * drand48() - 8;
    }
    void *buffer = calloc(1, grid_bytes(AGENTS, &rules, 2));
    struct grid *grid = grid_create(buffer, AGENTS, &rules, 2, kernel);
    for (int number = 0; number < FRAMES; number++) {
        struct frame *old = &frames[number % 2], *next = &frames[1 - number % 2];
        struct step step = {rules, 0.5, NULL, NULL, columns(old), columns(next), next->neighbours};
        grid_step(grid, &step, number > 0);
        compare(old, next);
    }
    grid_destroy(grid);
    free(buffer);
}

static bool are_near(const struct query *query, int64_t i, int64_t j) {
    double sum = 0;
    for (uint32_t axis = 0, n = query->dimensions; axis < n; axis++) {
        double d = fabs(query->points[i * n + axis] - query->points[j * n + axis]);
        sum += fmin(d, 1 - d) * fmin(d, 1 - d);
    }
    return sum <= query->radius * query->radius;
}

static void find_pairs(const struct kernel *kernel, uint32_t dimensions) {
    static double points[3 * POINTS];
    for (int index = 0; index < 3 * POINTS; index++)
        points[index] = drand48();
    struct query query = {points, POINTS, dimensions, 1, 0.1, {0}, {1, 1, 1}, {1, 1, 1}, 20000};
    void *buffer = malloc(search_bytes(&query));
    struct search *search = search_create(buffer, &query, kernel);
    int64_t count = search_run(search), expected = 0;
    for (int j = 0; j < POINTS; j++)
        for (int i = 0; i < j; i++)
            expected += are_near(&query, i, j);
    REQUIRE(count == expected);
    int64_t *i = malloc(count * sizeof *i), *j = malloc(count * sizeof *j);
    search_write(search, i, j);
    for (int64_t pair = 0; pair < count; pair++)
        REQUIRE(i[pair] < j[pair] && are_near(&query, i[pair], j[pair]));
    search_destroy(search);
    free(buffer), free(i), free(j);
}

static void exercise(const char *name, const struct kernel *flat, const struct kernel *solid) {
    if (!flat)
        return;
    flock(flat, 2), flock(solid, 3);
    find_pairs(flat, 2), find_pairs(solid, 3);
    puts(name);
}

int main(void) {
    srand48(1);
    exercise("avx512", kernel_avx512_2d(), kernel_avx512_3d());
    exercise("avx2", kernel_avx2_2d(), kernel_avx2_3d());
    exercise("portable", kernel_portable_2d(), kernel_portable_3d());
}
