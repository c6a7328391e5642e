/* The flags and epochs of one buffer of an exchange within a node: src/moe/device/{dispatch,counts,terms,combine}.hpp.
 *
 * The ranks make the same CALLS calls, in every possible sequence of dispatches and combines. Each access to another
 * rank's memory is a step of its own. A rank's blocks are one process, so one post stands for all their announcements.
 * Memory is sequentially consistent here; ThreadSanitizer checks the releases.
 *
 * Checked: no rank reads a count, a tag, a row or a result of another call, and none waits for ever.
 * Each FAULT_ switch breaks one rule, which scripts/model-check.sh requires spin to notice.
 */

#define UNDECIDED 0
#define DISPATCH 1
#define COMBINE 2

typedef BySource { byte from[RANKS] }
typedef ByEpoch { byte at[CALLS + 1] }

byte program[CALLS];

/* Mailboxes hold an epoch. A message is known by the epoch that it came with. */
BySource counts[RANKS], terms[RANKS], rows_sent[RANKS], results_ready[RANKS], results_read[RANKS];

/* Data is the number of the call that wrote it. */
BySource rows[RANKS];
byte results[RANKS];
ByEpoch meant[RANKS]; /* Only for the check: the results that a rank showed in each combine. */

#ifdef FAULT_WAIT_FOR_EQUAL_EPOCH
#define ARRIVED(mailbox, epoch) (mailbox == epoch)
#else
#define ARRIVED(mailbox, epoch) (mailbox >= epoch)
#endif

/* So that spin names the property that fails. */
hidden byte right_counts, right_rows, right_tag, right_results;
#define CHECK(property, holds) property = (holds); assert(property)

#define EACH_PEER(step) \
  do :: d_step { peer < RANKS && step; peer++ } :: d_step { peer == RANKS; peer = 0 }; break od
#define POST(mailboxes, epoch) EACH_PEER(true; mailboxes[peer].from[me] = epoch)
#define AWAIT(mailboxes, epoch) EACH_PEER(ARRIVED(mailboxes[me].from[peer], epoch))

inline read_rows() {
  EACH_PEER(true; CHECK(right_rows, rows[me].from[peer] == dispatches))
}

inline exchange_counts() {
  POST(counts, dispatches);
  POST(terms, dispatches);
#ifndef FAULT_NO_CREDIT
  EACH_PEER(ARRIVED(terms[me].from[peer], dispatches); CHECK(right_counts, terms[me].from[peer] == dispatches));
  EACH_PEER(ARRIVED(counts[me].from[peer], dispatches); CHECK(right_counts, counts[me].from[peer] == dispatches))
#endif
}

inline dispatch() {
  read_rows(); /* The stream may use the last rows up to here. */
  dispatches++;
  exchange_counts();
#ifdef FAULT_ANNOUNCE_BEFORE_ROWS
  POST(rows_sent, dispatches);
#endif
  EACH_PEER(true; rows[peer].from[me] = dispatches);
  POST(rows_sent, dispatches);
  AWAIT(rows_sent, dispatches);
  read_rows();
  results[me] = call + 1 /* The experts write `output`, whether or not a combine follows. */
}

inline stage_results() {
#ifndef FAULT_NO_WAIT_FOR_READERS
  AWAIT(results_read, combines - 1);
#endif
  results[me] = call + 1
}

inline combine() {
  combines++;
  if /* Each rank decides for itself whether `y` is `output`. */
  :: stage_results()
  :: skip
  fi;
  meant[me].at[combines] = results[me];
  POST(results_ready, combines);
  AWAIT(results_ready, combines);
#ifdef FAULT_TAG_OF_A_RANK_AHEAD
  /* The real wait passes over the tag of a post that has been overtaken. */
  EACH_PEER(true; CHECK(right_tag, results_ready[me].from[peer] == combines));
#endif
#ifdef FAULT_RELEASE_BEFORE_READING
  POST(results_read, combines);
#endif
  EACH_PEER(true; CHECK(right_results, results[peer] == meant[peer].at[combines]));
  POST(results_read, combines)
}

active [RANKS] proctype rank() {
  byte me = _pid, call, dispatches, combines, peer;
  do
  :: call == CALLS -> break
  :: call < CALLS ->
    atomic { /* The first rank to reach a call chooses it. */
      if
      :: program[call] == UNDECIDED -> program[call] = DISPATCH
      :: program[call] == UNDECIDED && call > 0 -> program[call] = COMBINE
      :: else
      fi
    };
    if
    :: program[call] == DISPATCH -> dispatch()
    :: program[call] == COMBINE -> combine()
    fi;
    call++
  od
}
