// Work shared among the threads of torch's own OpenMP pool, so that no second pool spins beside it.
#pragma once

#include <stdatomic.h>

#include "vector.h"

struct worker {
    int threads;
    atomic_llong *tickets;
    i64 first_ticket;
    void *scratch;  // This thread's own.
};

// Calls `work` on each thread of a team. Returns false if there is no memory for their scratch.
bool run_team(void (*work)(struct worker *, const void *), const void *job, int threads,
              i64 scratch_bytes);

// Gives the next of `count` tasks. When none is left, waits for the whole team and returns -1.
i64 next_task(struct worker *worker, i64 count);

#define FOR_TASKS(task, worker, count) for (i64 task; (task = next_task(worker, count)) >= 0;)

// Hands out aligned pieces of one allocation. With no base, it only adds up their size.
struct arena {
    char *base;
    i64 used;
};

INLINE void *take(struct arena *arena, i64 numbers) {
    void *piece = arena->base ? arena->base + arena->used : NULL;
    arena->used += divide_up(4 * numbers, 128) * 128;
    return piece;
}

// Where the `part`th of `parts` even shares of `total` begins.
INLINE i64 share(i64 total, i64 part, i64 parts) { return total * part / parts; }

// Light work on each row, in one stretch per thread.
#define FOR_ROWS(row, worker, rows)                                   \
    FOR_TASKS (stretch, worker, worker->threads)                      \
        for (i64 row = share(rows, stretch, worker->threads),         \
                 end_row = share(rows, stretch + 1, worker->threads); \
             row < end_row; row++)
