#include "team.h"

#include <stdlib.h>

#include "pairs.h"

// GNU's entry points, which LLVM's and Intel's runtimes have too.
static struct openmp {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    void (*barrier)(void);
    int (*thread_number)(void);
    int (*thread_count)(void);
} openmp;

struct team {
    void (*work)(struct worker *, const void *);
    const void *job;
    char *scratch;
    i64 scratch_bytes;
    _Alignas(128) atomic_llong tickets;
};

EXPORT void affix_use_openmp(const struct openmp *runtime) { openmp = *runtime; }

EXPORT int affix_lanes(void) { return LANES; }
EXPORT int affix_paired(void) { return PAIRED; }

static void join(void *argument) {
    struct team *team = argument;
    char *scratch = team->scratch + openmp.thread_number() * team->scratch_bytes;
    team->work(&(struct worker){openmp.thread_count(), &team->tickets, 0, scratch}, team->job);
}

bool run_team(void (*work)(struct worker *, const void *), const void *job, int threads,
              i64 scratch_bytes) {
    scratch_bytes = (scratch_bytes / 128 + 1) * 128;
    struct team team = {work, job, aligned_alloc(128, threads * scratch_bytes), scratch_bytes, 0};
    if (!team.scratch) return false;
    openmp.parallel(join, &team, threads, 0);
    free(team.scratch);
    return true;
}

i64 next_task(struct worker *worker, i64 count) {
    i64 ticket = atomic_fetch_add_explicit(worker->tickets, 1, memory_order_relaxed);
    if (ticket - worker->first_ticket < count) return ticket - worker->first_ticket;
    // Every thread draws exactly one ticket too many, so the counter never needs a reset.
    worker->first_ticket += count + worker->threads;
    if (worker->threads > 1) openmp.barrier();
    return -1;
}
