"""Real processes are killed and stopped, and the others carry on. tests/chaos does the same at random."""

import signal
import time

import pytest

from mortal_ranks import Job, results


def assert_all_blame(rank, failures):
    for failure in failures:
        assert failure.ranks == [rank] and f"rank {rank}" in failure.message, failure


def rounds_with_a_late_rank(job, active):
    early = job.start(active[:-1], "rounds", 2, active)
    time.sleep(0.8)
    results([*early, *job.start(active[-1:], "rounds", 2, active)])


def test_a_rank_is_killed_in_a_dispatch_and_then_replaced(backend):
    victim, held_back = 1, 3
    with Job(backend, 4, timeout=30, spares=1) as job:
        everyone, survivors = job.without(), job.without(victim)
        job.call(everyone, "rounds", 4, everyone)

        early = job.start(job.without(held_back), "announced_rounds")
        assert results(early) == ["dispatching"] * 3
        time.sleep(0.3)
        assert all(process.is_busy() for process in early)
        killed = job.ranks[victim].signal(signal.SIGKILL)
        job.ranks[held_back].start("rounds", 2, everyone)
        failures = [job.ranks[rank].failure() for rank in survivors]
        assert_all_blame(victim, failures)
        noticed = max(failure.at for failure in failures) - killed
        assert noticed < 10, "the others waited for the timeout"

        assert job.call(survivors, "recover") == [[victim]] * 3
        resumed = max(job.call(survivors, "rounds", 6, survivors)) - killed
        print(f"{backend}: reported after {noticed:.3f} s, exchanging after {resumed:.3f} s")

        assert job.replace(victim, survivors) == [[]] * 4
        job.call(everyone, "rounds", 6, everyone)
        job.call(everyone, "close")


def test_a_kill_releases_ranks_that_wait_for_another_which_is_late():
    victim, late = 1, 3
    with Job("cpu", 4, timeout=30) as job:
        results(job.start(job.without(late), "announced_rounds"))
        time.sleep(0.2)
        killed = job.ranks[victim].signal(signal.SIGKILL)
        failures = [job.ranks[rank].failure() for rank in job.without(victim, late)]
        assert_all_blame(victim, failures)
        assert max(failure.at for failure in failures) - killed < 1
        assert job.call(job.without(victim), "recover") == [[victim]] * 3
        rounds_with_a_late_rank(job, job.without(victim))


def test_the_death_of_an_excluded_rank_ends_no_wait():
    with Job("cpu", 4, timeout=30) as job:
        job.call(job.without(), "exclude", 1)
        job.call(job.without(1), "exclude", 2)
        job.ranks[2].end()
        rounds_with_a_late_rank(job, [0, 3])
        # Rank 1 has not heard of the second exclusion.
        job.call(job.without(2), "exclude", 1, False)
        rounds_with_a_late_rank(job, [0, 1, 3])


def test_a_kill_ends_a_collective_call_of_the_host_that_waits_for_another_rank():
    victim, late = 1, 2
    with Job("cpu", 3, timeout=30) as job:
        job.start(job.without(late), "allocate")
        time.sleep(0.3)
        killed = job.ranks[victim].signal(signal.SIGKILL)
        failure = job.ranks[0].failure()
        assert_all_blame(victim, [failure])
        assert failure.at - killed < 1


def test_a_rank_that_closes_ends_no_wait_for_another():
    with Job("cpu", 3, timeout=30) as job:
        job.call(job.without(), "allocate")
        job.call([2], "close")
        waiting = job.start([0], "await_signal", 1)
        time.sleep(0.8)
        job.call([1], "send_signal", 0)
        results(waiting)


@pytest.mark.parametrize(("victim", "nodes"), [(5, 1), (0, 1), (0, 2)])
def test_of_8_ranks_all_know_of_a_kill_in_1_s_and_exchange_again_in_2_s(victim, nodes):
    with Job("cpu", 8, timeout=30, nodes=nodes) as job:
        survivors = job.without(victim)
        assert results(job.start(job.without(), "ride_out", survivors)) == ["running"] * 8
        killed = job.ranks[victim].signal(signal.SIGKILL)
        failures, lost, first_rounds = zip(*results(job.ranks[rank] for rank in survivors), strict=True)
    noticed, resumed = max(failure.at for failure in failures) - killed, max(first_rounds) - killed
    print(f"rank {victim}, {nodes} node(s): reported after {noticed:.3f} s, exchanging after {resumed:.3f} s")
    assert_all_blame(victim, failures)
    assert lost == ([victim],) * 7
    assert noticed < 1 and resumed < 2


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_stopped_rank_is_named_and_when_it_wakes_gets_an_error_and_spoils_nothing(nodes):
    stopped = 2
    with Job("cpu", 4, timeout=1.5, nodes=nodes) as job:
        survivors, sleeper = job.without(stopped), job.ranks[stopped]
        assert results(job.start(job.without(), "rounds_until_failure")) == ["running"] * 4
        sleeper.signal(signal.SIGSTOP)
        assert_all_blame(stopped, [job.ranks[rank].failure() for rank in survivors])
        assert job.call(survivors, "recover") == [[stopped]] * 3

        exchanging = job.start(survivors, "rounds", 40, survivors)
        sleeper.signal(signal.SIGCONT)
        sleeper.failure()
        for _ in range(2):
            sleeper.start("recover").failure()
        results(exchanging)
        job.call(survivors, "rounds", 4, survivors)


def test_a_rank_survives_reading_what_another_node_sent_before_it_died():
    victim, paused = 0, 2
    # Whether rows are on their way at the pause is a matter of chance.
    for _ in range(3):
        with Job("cpu", 4, timeout=30, nodes=2) as job:
            survivors = job.without(victim)
            assert results(job.start(job.without(), "rounds_until_failure")) == ["running"] * 4
            job.ranks[paused].signal(signal.SIGSTOP)
            time.sleep(0.05)
            job.ranks[victim].end()
            job.ranks[paused].signal(signal.SIGCONT)
            assert_all_blame(victim, [job.ranks[rank].failure() for rank in survivors])
            assert job.call(survivors, "recover") == [[victim]] * 3
            job.call(survivors, "rounds", 4, survivors)


@pytest.mark.parametrize(("first", "second", "nodes"), [(3, 0, 1), (0, 4, 2)])
def test_a_second_rank_is_killed_during_recover(first, second, nodes):
    held_back = 1
    with Job("cpu", 6, timeout=30, nodes=nodes) as job:
        assert results(job.start(job.without(), "rounds_until_failure")) == ["running"] * 6
        job.ranks[first].signal(signal.SIGKILL)
        assert_all_blame(first, [job.ranks[rank].failure() for rank in job.without(first)])

        early = job.start(job.without(first, held_back), "recover")
        time.sleep(0.2)
        assert all(process.is_busy() for process in early)
        job.ranks[second].signal(signal.SIGKILL)
        job.ranks[second].end()
        job.ranks[held_back].start("recover")
        survivors = job.without(first, second)
        assert results(job.ranks[rank] for rank in survivors) == [sorted([first, second])] * 4
        job.call(survivors, "rounds", 4, survivors)
