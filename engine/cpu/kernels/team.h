// The threads of one pass. They share out numbered pieces of work, and wait at barriers for all to be done.
//
// A barrier waits for the work and not for the threads. A thread often wakes late, or on its teammate's core,
// because another process is using its own. The others then go on without it. When it comes, it runs through
// the steps that it has missed, and finds nothing left to do in them.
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

// These count pieces from the start of the pass, and are never reset.
typedef struct {
  Counter done;
  Counter taken[MAX_THREADS];  // the pieces of each thread's shares that any thread has taken
} Team;

// One thread's private state.
typedef struct {
  Team *team;
  int index, size;
  int shared;      // the pieces of the pass so far, which every thread counts alike
  int unreported;  // the pieces that this thread has taken since its last barrier
  int helping;     // how many threads' shares of the current work this thread has seen taken
  int share_ends[MAX_THREADS];      // what each `taken` will be once all the current work has been taken
  const char *fetched, *fetch_end;  // the next layer's weights, which this thread prefetches while it waits
} Member;

INLINE Member join(Team *team) {
  return (Member){team, omp_get_thread_num(), omp_get_num_threads()};
}

// A pass has hundreds of barriers, and OpenMP's own makes a system call at each.
static void barrier(Member *me) {
  if (me->unreported) me->team->done.value += me->unreported;
  me->unreported = 0;
  for (int spins = 0; me->team->done.value < me->shared; spins++) {
    for (int line = 0; line < FETCH_LINES && me->fetched < me->fetch_end; line++, me->fetched += 64)
      __builtin_prefetch(me->fetched, 0, 2);
    if (spins > 2000) sched_yield();
#if defined(__x86_64__)
    _mm_pause();
#endif
  }
}

INLINE int share_start(const Member *me, int64_t owner, int count) { return owner * count / me->size; }

static int begin_sharing(Member *me, int count) {
  me->shared += count, me->helping = 0;
  for (int owner = 0; owner < me->size; owner++)
    me->share_ends[owner] += share_start(me, owner + 1, count) - share_start(me, owner, count);
  return 0;
}

// Returns the next of `count` pieces, or -1. A thread walks its own share in order, which keeps its
// prefetches useful, and then steals work from any thread that has fallen behind.
static int take(Member *me, int count) {
  for (; me->helping < me->size; me->helping++) {
    int owner = (me->index + me->helping) % me->size, end = me->share_ends[owner];
    atomic_int *taken = &me->team->taken[owner].value;
    for (int next = *taken; next < end;)
      if (atomic_compare_exchange_weak(taken, &next, next + 1)) {
        me->unreported++;
        return share_start(me, owner + 1, count) - (end - next);
      }
  }
  return -1;
}

// Every thread must reach every such loop, and run it to its end. Outside its pieces a thread must touch
// nothing that the pass writes, since the other threads may be far ahead.
#define SHARE(me, piece, count) for (int piece = begin_sharing(me, count); (piece = take(me, count)) >= 0;)

// Counts one piece that only the thread which called the pass may do. Returns whether this is that thread.
INLINE int is_callers_turn(Member *me) {
  me->shared++, me->unreported += me->index == 0;
  return me->index == 0;
}
