// The threads of one pass: a barrier, and a way to share out numbered pieces of work.
#pragma once
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>

#include "vector.h"

#define MAX_THREADS 256
#define FETCH_LINES 8  // cache lines to prefetch per spin of a wait, about what memory delivers in that time

typedef struct {
  _Alignas(64) atomic_int value;
} Counter;

typedef struct {
  Counter arrived, generation, taken[MAX_THREADS];
} Team;

// One thread's private state.
typedef struct {
  Team *team;
  int index, size;
  int helping;  // how many threads' shares of the current work this thread has seen finished
  const char *fetched, *fetch_end;  // the next layer's weights, which this thread prefetches while it waits
} Member;

INLINE Member join(Team *team) {
  return (Member){team, omp_get_thread_num(), omp_get_num_threads()};
}

// A pass has hundreds of barriers, and OpenMP's own makes a system call at each.
static void barrier(Member *me) {
  Team *team = me->team;
  int generation = team->generation.value;
  me->helping = 0;
  if (++team->arrived.value == me->size) {
    for (int i = 0; i < me->size; i++) team->taken[i].value = 0;
    team->arrived.value = 0;
    team->generation.value++;
    return;
  }
  for (int spins = 0; team->generation.value == generation; spins++) {
    for (int line = 0; line < FETCH_LINES && me->fetched < me->fetch_end; line++, me->fetched += 64)
      __builtin_prefetch(me->fetched, 0, 2);
    if (spins > 2000) sched_yield();
#if defined(__x86_64__)
    _mm_pause();
#endif
  }
}

// Returns the next of `count` pieces, or -1. A thread walks its own share in order, which keeps its
// prefetches useful, and then steals work from any thread that has fallen behind.
// A barrier must separate one set of pieces from the next.
static int take(Member *me, int count) {
  for (; me->helping < me->size; me->helping++) {
    int64_t owner = (me->index + me->helping) % me->size;
    int piece = owner * count / me->size + me->team->taken[owner].value++;
    if (piece < (owner + 1) * count / me->size) return piece;
  }
  return -1;
}

#define SHARE(me, piece, count) for (int piece; (piece = take(me, count)) >= 0;)
