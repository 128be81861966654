// Ends a job in which a rank has failed or fallen silent. It is not Python, as IREE holds the interpreter's
// lock for all of a module's load, which can take minutes or wait for another rank.
#include "job.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { TICK_NANOSECONDS = 100000000, TICKS_IN_A_BEAT = 5, SECOND = 1000000000 };
enum { GRACE_SECONDS = 2 };  // from a failure to the job's end, in which callers and clients get their errors
enum peer_state { ALIVE, LEAVING, FAILED };

struct peer {
  int rank;
  char sent, received;
  bool is_sending, is_receiving;
  handle sending, receiving;
  int64_t silence;
};

struct mpi kvpass_mpi;
static char reason[1024];
static atomic_flag has_reason = ATOMIC_FLAG_INIT;
static atomic_bool has_failed, is_leaving;

void kvpass_use_mpi(const struct mpi* given) { kvpass_mpi = *given; }

void kvpass_fail(const char* why) {
  if (atomic_flag_test_and_set(&has_reason)) return;
  snprintf(reason, sizeof reason, "%.900s; the job is ending", why);
  has_failed = true;
}

const char* kvpass_failure(void) { return has_failed ? reason : NULL; }

void kvpass_leave(void) { is_leaving = true; }

static void fail_because_of(const struct peer* peer, const char* what) {
  char why[128];
  snprintf(why, sizeof why, "rank %d %s", peer->rank, what);
  kvpass_fail(why);
}

static bool succeeds(const struct peer* peer, int status) {
  if (status) fail_because_of(peer, "cannot be reached");
  return !status;
}

static bool is_done(const struct peer* peer, handle* request) {
  mpi_status status;
  int done = 0;
  return succeeds(peer, kvpass_mpi.test(request, &done, status)) && done;
}

static void send_state(struct peer* peer, enum peer_state state, bool is_due) {
  const struct mpi* mpi = &kvpass_mpi;
  if (peer->is_sending && is_done(peer, &peer->sending)) peer->is_sending = false;
  if (peer->is_sending || peer->sent != ALIVE || (state == ALIVE && !is_due)) return;
  peer->sent = state;
  peer->is_sending = succeeds(peer, mpi->isend(&peer->sent, 1, mpi->byte, peer->rank, 0, mpi->beats, &peer->sending));
}

static void receive_state(struct peer* peer) {
  const struct mpi* mpi = &kvpass_mpi;
  while (!has_failed && (peer->is_receiving || peer->received == ALIVE)) {
    if (!peer->is_receiving)
      peer->is_receiving =
          succeeds(peer, mpi->irecv(&peer->received, 1, mpi->byte, peer->rank, 0, mpi->beats, &peer->receiving));
    if (!peer->is_receiving || !is_done(peer, &peer->receiving)) return;
    peer->is_receiving = false;
    peer->silence = 0;
    if (peer->received == FAILED) fail_because_of(peer, "has failed");
  }
}

static _Noreturn void end_job(struct peer* first) {
  fprintf(stderr, "kvpass: error: %s\n", reason);
  signal(SIGALRM, SIG_DFL);
  alarm(2 * GRACE_SECONDS);  // in case MPI waits for the lost rank
  for (int64_t start = nanoseconds(); nanoseconds() - start < (int64_t)GRACE_SECONDS * SECOND;) {
    if (first && first->rank == 0) send_state(first, FAILED, true);  // it has the clients
    sleep_for(TICK_NANOSECONDS);
  }
  kvpass_mpi.abort(kvpass_mpi.beats, 1);
  _exit(1);
}

// Returns once this rank and its peers have all said that they are leaving; after a failure, never.
void kvpass_watch(const int* ranks, int count, int timeout_seconds) {
  struct peer* peers = calloc(count + 1, sizeof *peers);
  if (!peers) kvpass_fail("there is too little memory");
  for (int i = 0; peers && i < count; ++i) peers[i].rank = ranks[i];
  char silent[64];
  snprintf(silent, sizeof silent, "has been silent for %d s", timeout_seconds);
  for (int64_t tick = 0, then = nanoseconds(); !has_failed; ++tick) {
    // Capped, so that a job that was suspended as a whole does not time out.
    int64_t now = nanoseconds(), passed = now - then < SECOND ? now - then : SECOND;
    bool is_over = is_leaving;
    for (struct peer* peer = peers; peer < peers + count; ++peer) {
      peer->silence += passed;
      send_state(peer, is_leaving ? LEAVING : ALIVE, tick % TICKS_IN_A_BEAT == 0);
      receive_state(peer);
      if (peer->is_receiving && peer->silence > (int64_t)timeout_seconds * SECOND) fail_because_of(peer, silent);
      is_over &= peer->sent == LEAVING && !peer->is_sending && !peer->is_receiving;
    }
    if (is_over && !has_failed) {
      free(peers);
      return;
    }
    then = now;
    sleep_for(TICK_NANOSECONDS);
  }
  end_job(count ? peers : NULL);
}
