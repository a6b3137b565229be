/* Finding and summing neighbours.
 *
 * Rows are in order of x, so the candidates of a squad of consecutive agents are one short run in
 * each of three rows, or of nine in three dimensions. */

struct vectors {
    floats on[DIMENSIONS];
};

/* What agents have seen. Each is among its own `near`. `push` is the sum of -d / |d|². */
struct sums {
    ints near, close;
    struct vectors offset, velocity, push;
};

INLINE float square(float value) {
    return value * value;
}

INLINE floats norm2(struct vectors v) {
    floats sum = v.on[X] * v.on[X];
    FOR_AXES_FROM (Y)
        sum += v.on[axis] * v.on[axis];
    return sum;
}

INLINE struct vectors scale(struct vectors v, floats by) {
    FOR_AXES
        v.on[axis] *= by;
    return v;
}

INLINE struct vectors add_scaled(struct vectors sum, struct vectors v, floats by) {
    FOR_AXES
        sum.on[axis] += v.on[axis] * by;
    return sum;
}

/* The survey leaves memory idle, so it asks for what the move and the next sort will need: with
 * each squad, a cache line of three of these columns. */
struct wanted {
    const void *columns[4][3];
};

INLINE struct wanted wanted_by(const struct step *step, const struct scene *scene) {
    const struct agents *old = &step->old, *next = &step->next;
    const size_t in = scene->upcoming[0], out = scene->output;
    return (struct wanted){{
        {old->position[X] + in, next->position[X] + out, next->position[Y] + out},
        {old->velocity[X] + in, next->velocity[X] + out, next->velocity[Y] + out},
        {old->velocity[Y] + in, next->id + out, step->neighbours + out},
        {old->id + in, old->position[Y] + in, old->position[Y] + scene->upcoming[1]},
    }};
}

/* In three dimensions the rows were sorted beforehand, and are read in order. */
INLINE void fetch(const struct wanted *wanted, size_t place) {
    UNROLLED
    for (int index = 0; DIMENSIONS == 2 && index < 3; index++) {
        uintptr_t column = (uintptr_t)wanted->columns[place / SQUAD % 4][index];
        __builtin_prefetch((const void *)(column + 4 * place + 64), 0, 3);
    }
}

struct squad {
    words position[DIMENSIONS];
    struct sums sums;
};

INLINE struct squad squad_at(const struct row *row, size_t place) {
    struct squad squad = {0};
    FOR_AXES
        squad.position[axis] = load_squad(row->agents.position[axis] + place);
    return squad;
}

/* From the squad to the CANDIDATES agents from `place` on. `aspect` is NULL in a square or cube. */
INLINE struct vectors offsets(const struct squad *squad, const float *aspect,
                              const struct agents *row, size_t place) {
    struct vectors d;
    FOR_AXES {
        d.on[axis] =
            to_floats((ints)(load_candidates(row->position[axis] + place) - squad->position[axis]));
        if (aspect && axis != X)
            d.on[axis] *= aspect[axis];
    }
    return d;
}

INLINE void add_near(struct sums *sums, mask near, struct vectors d, const struct agents *row,
                     size_t place) {
    sums->near = count_where(near, sums->near);
    FOR_AXES {
        floats velocity = (floats)load_candidates(row->velocity[axis] + place);
        sums->offset.on[axis] = add_where(near, sums->offset.on[axis], d.on[axis]);
        sums->velocity.on[axis] = add_where(near, sums->velocity.on[axis], velocity);
    }
}

INLINE void add_close(struct sums *sums, mask close, struct vectors d, floats weight) {
    sums->close = count_where(close, sums->close);
    FOR_AXES
        sums->push.on[axis] = add_product_where(close, sums->push.on[axis], d.on[axis], weight);
}

/* The first place from `place` on whose x is at least `bound`. */
INLINE size_t search(const uint32_t *x, size_t place, uint32_t bound) {
    while (!LIKELY(x[place + LANES - 1] >= bound))
        place += LANES;
    return place + __builtin_ctz(~bits_below(load(x + place), splat_word(bound)));
}

/* Meets the agents from `first` to `end`, and no others. */
INLINE void meet_exactly(struct squad *squad, const struct rules *rules, const struct agents *row,
                         int32_t first, int32_t end) {
    for (; first < end; first += CANDIDATES) {
        struct vectors d = offsets(squad, rules->aspect, row, first);
        floats squared = norm2(d);
        mask near = ints_below(lane_numbers() % CANDIDATES, (ints)splat_word(end - first)) &
                    below(squared, splat(square(rules->radius)));
        mask close = near & below(squared, splat(square(rules->separation_radius))) &
                     below(splat(square(rules->coincident)), squared);
        add_near(&squad->sums, near, d, row, first);
        add_close(&squad->sums, close, d, -1 / squared);
    }
}

/* The survey of any squad at all. `starts` are where its candidates begin, short of the seam. */
OUTLINE void survey_carefully(const struct rules *rules, const struct scene *scene, size_t place,
                              const size_t starts[SIDES], struct sums *sums) {
    const struct row *own = &scene->rows[0];
    const size_t last = own->count - place < SQUAD ? own->count - 1 : place + SQUAD - 1;
    const uint32_t left = own->agents.position[X][place], low = left - reach_in_ticks(rules);
    const uint32_t right = own->agents.position[X][last], high = right + reach_in_ticks(rules);
    struct squad squad = squad_at(own, place);
    for (int index = 0; index < SIDES; index++) {
        const struct row *row = &scene->rows[index];
        const uint32_t *x = row->agents.position[X], first = starts[index];
        uint32_t end = high < right ? row->count : search(x, first, high), tail = row->count,
                 head = 0;
        while (low > left && tail > end && x[tail - 1] > low)
            tail--;
        while (high < right && head < first && x[head] < high)
            head++;
        meet_exactly(&squad, rules, &row->agents, first, end);
        meet_exactly(&squad, rules, &row->agents, tail, row->count);
        meet_exactly(&squad, rules, &row->agents, 0, head);
    }
    *sums = squad.sums;
}

/* The quick survey has one comparison for each radius. It takes `origin` - |d|², which is negative
 * unless the two coincide; and as integers, negative floats come first and in order of size. */
struct sight {
    uint32_t reach;
    uint32_t first_x, end_x; /* between these, no squad sees across the seam */
    floats origin, near;
    ints close;
};

INLINE struct sight sight_of(const struct rules *rules, bool cramped) {
    const float radius = rules->radius, coincident = square(rules->coincident);
    const float close = rules->separation_radius < radius ? rules->separation_radius : radius;
    const uint32_t reach = reach_in_ticks(rules);
    /* 1 / (origin - |d|²) must pass for -1 / |d|². That takes radii far beyond coincidence, and an
     * origin well short of the next whole number, which |d|² could be. */
    const bool parts = close > rules->coincident;
    const bool quick = !cramped && (parts ? close : radius) > 1e4f * rules->coincident;
    const float half = quick ? (int64_t)coincident + 0.5f : 0,
                origin = half < coincident ? half : coincident;
    return (struct sight){
        .reach = reach,
        .first_x = reach,
        .end_x = quick ? -reach : 0,
        .origin = splat(origin),
        .near = splat(origin - square(radius)),
        .close = (ints)splat(parts ? origin - square(close) : -0.0f),
    };
}

/* The last vector of a run may hold agents beyond it, or padding. They are too far to count. */
INLINE void meet_until(struct squad *squad, const struct sight *sight, const float *aspect,
                       const struct agents *row, size_t place, uint32_t end_x) {
    for (; row->position[X][place] < end_x; place += CANDIDATES) {
        struct vectors d = offsets(squad, aspect, row, place);
        floats depth = sight->origin;
        FOR_AXES
            depth -= d.on[axis] * d.on[axis];
        add_near(&squad->sums, below(sight->near, depth), d, row, place);
        add_close(&squad->sums, ints_below((ints)depth, sight->close), d, 1 / depth);
    }
}

/* Moves `starts` on to where the candidates of the squad at `place` begin, in each row. */
INLINE void find_starts(size_t starts[SIDES], const struct scene *scene, uint32_t reach,
                        size_t place) {
    uint32_t left = scene->rows[0].agents.position[X][place], low = left < reach ? 0 : left - reach;
    UNROLLED
    for (int row = 0; row < SIDES; row++)
        starts[row] = search(scene->rows[row].agents.position[X], starts[row], low);
}

/* Fills in the sums of the squads from `first` to `end`. `cursors` are the first one's starts, and
 * are left at the next one's. A search is slow to answer, so each is made a squad early. */
INLINE void survey(const struct rules *rules, const float *aspect, const struct scene *scene,
                   const struct wanted *wanted, size_t first, size_t end, size_t cursors[SIDES],
                   struct sums *restrict sums) {
    const struct sight sight = sight_of(rules, scene->cramped);
    const struct row *own = &scene->rows[0];
    size_t next[SIDES], starts[SIDES], place;
    UNROLLED
    for (int row = 0; row < SIDES; row++)
        next[row] = cursors[row];
    for (place = first; place < end; place += SQUAD, sums++) {
        UNROLLED
        for (int row = 0; row < SIDES; row++)
            starts[row] = next[row];
        const uint32_t left = own->agents.position[X][place],
                       right = own->agents.position[X][place + SQUAD - 1];
        find_starts(next, scene, sight.reach, place + SQUAD);
        fetch(wanted, place);
        if (!LIKELY(left >= sight.first_x && right < sight.end_x)) {
            /* Passing `starts` itself would keep it out of the registers. */
            UNROLLED
            for (int row = 0; row < SIDES; row++)
                cursors[row] = starts[row];
            survey_carefully(rules, scene, place, cursors, sums);
            continue;
        }
        struct squad squad = squad_at(own, place);
        UNROLLED
        for (int row = 0; row < SIDES; row++)
            meet_until(&squad, &sight, aspect, &scene->rows[row].agents, starts[row],
                       right + sight.reach);
        *sums = squad.sums;
    }
    for (; place % LANES; place += SQUAD, sums++)
        sums[0] = sums[-1]; /* for lanes that hold no agent */
    UNROLLED
    for (int row = 0; row < SIDES; row++)
        cursors[row] = next[row];
}

/* Compiled twice, so that a square or a cube pays for no scaling. */
OUTLINE void survey_square(const struct rules *rules, const struct scene *scene,
                           const struct wanted *wanted, size_t first, size_t end,
                           size_t cursors[SIDES], struct sums *restrict sums) {
    survey(rules, NULL, scene, wanted, first, end, cursors, sums);
}

OUTLINE void survey_oblong(const struct rules *rules, const struct scene *scene,
                           const struct wanted *wanted, size_t first, size_t end,
                           size_t cursors[SIDES], struct sums *restrict sums) {
    const float aspect[3] = {1, rules->aspect[Y], rules->aspect[Z]};
    survey(rules, aspect, scene, wanted, first, end, cursors, sums);
}

#if CANDIDATES > 1
#define FOLD(field)                                                                                \
    (__typeof__(a.field))evens((words)a.field, (words)b.field) +                                   \
        (__typeof__(a.field))odds((words)a.field, (words)b.field)

/* Adds up adjacent lanes: those of a, then those of b. */
INLINE struct sums fold(struct sums a, struct sums b) {
    struct sums both = {.near = FOLD(near), .close = FOLD(close)};
    FOR_AXES {
        both.offset.on[axis] = FOLD(offset.on[axis]);
        both.velocity.on[axis] = FOLD(velocity.on[axis]);
        both.push.on[axis] = FOLD(push.on[axis]);
    }
    return both;
}
#endif

/* The sums of CANDIDATES squads, with one lane for each agent. */
INLINE struct sums total(const struct sums *squads) {
#if CANDIDATES == 4
    return fold(fold(squads[0], squads[1]), fold(squads[2], squads[3]));
#elif CANDIDATES == 2
    return fold(squads[0], squads[1]);
#else
    return squads[0];
#endif
}
