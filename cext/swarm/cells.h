/* What the search for pairs hands a kernel. See README.md. */
#ifndef SHOAL_CELLS_H
#define SHOAL_CELLS_H

#include <math.h>
#include <stddef.h>

#include "step.h"

#define FINE 4       /* cells to a radius along X; along the other axes there is one */
#define PAIR_BLOCK 8 /* candidates that are tested at once, and spare places in every column */
#define FAR 0x1p40   /* cells from the origin, within which rounding cannot misplace a point */

/* Points in the order of their buckets. Cell (x, y, z) is in bucket x + y·stride[Y] + z·stride[Z],
 * round a ring. The strides keep the windows of the rows around any cell from overlapping. */
struct cells {
    uint32_t dimensions;
    uint32_t mask, stride[3];  /* mask + 1 is the number of buckets, a power of two */
    double width[3], scale[3]; /* of a cell, and its inverse */
    double sight;              /* a little over the radius */
    double radius_squared;
    double zero;    /* see `squared` in partners.h */
    double seam[3]; /* the side of a wrapping world that is over two radii wide, or 0 */
    double fold[3]; /* the side of a narrower one, which has a single cell; or infinity */
    double *position[3];
    uint32_t *bucket; /* by place */
    uint32_t *start;  /* each bucket's first place, and then their end */
};

/* The places of the partners of some consecutive points. Each pair is under one of its two. */
struct partners {
    uint32_t *places;
    uint32_t *grown; /* the same, once they have outgrown their first room; from malloc */
    size_t count, room;
    uint32_t *counts; /* by place */
};

/* For each set of bits, the numbers of those that are set. */
extern uint32_t set_bits[1 << PAIR_BLOCK][PAIR_BLOCK];

/* Makes room for `more` places, or returns false. */
bool partners_grow(struct partners *found, size_t more);

static inline uint32_t cell_of(const struct cells *cells, uint32_t axis, double coordinate) {
    double cell = coordinate * cells->scale[axis];
    /* A remainder is exact, and a whole turn of the ring changes no bucket. */
    if (__builtin_expect(!(fabs(cell) < FAR), 0))
        cell = fmod(coordinate, cells->width[axis] * (cells->mask + 1.0)) * cells->scale[axis];
    const int64_t whole = (int64_t)cell;
    return (uint32_t)(whole - (cell < (double)whole));
}

static inline uint32_t bucket_of(const struct cells *cells, const double *point) {
    uint32_t bucket = 0;
    for (uint32_t axis = 0; axis < cells->dimensions; axis++)
        bucket += cell_of(cells, axis, point[axis]) * cells->stride[axis];
    return bucket & cells->mask;
}

#endif
