"""The verdict on a wait, with scripted statuses and time."""

from absl.testing import absltest

from jaxdist.cluster.health._faults import Fault, name_ranks
from jaxdist.cluster.health._waiting import Status, Wait


def verdict(statuses_at, missing, *, patient=True, until=5000):
    """Returns the second at which a wait with a timeout of 10 s fails, and its message."""
    wait = Wait("the step", 10, 0, patient=patient)
    for now in range(until):
        statuses = {
            rank: Status(**{"beat": now, **fields}) for rank, fields in enumerate(statuses_at(now))
        }
        if fault := wait.judge(statuses, missing, now):
            return now, str(fault)
    return None


class WaitTest(absltest.TestCase):
    def test_stuck_rank_is_named_but_not_one_that_waits_for_it(self):
        found = verdict(lambda now: [{}, {"waiting": True}, {}], missing=[1, 2])
        self.assertEqual(found, (10, "rank 2 did not reach the step within 10 s"))

    def test_ranks_that_wait_for_each_other_time_out(self):
        found = verdict(lambda now: [{"waiting": True}] * 2, missing=[1])
        self.assertEqual(found, (10, "rank 1 did not reach the step within 10 s"))

    def test_rank_that_never_published_is_named(self):
        self.assertEqual(verdict(lambda now: [{}], missing=[1])[0], 10)

    def test_timeout_starts_after_the_long_work(self):
        def statuses(now):
            return [{}, {"busy": "compiling" if now <= 100 else ""}]

        self.assertEqual(verdict(statuses, missing=[1])[0], 110)
        self.assertEqual(verdict(statuses, missing=[1], patient=False)[0], 10)

    def test_endless_work_ends_too(self):
        now, message = verdict(lambda now: [{}, {"busy": "saving"}], missing=[1])
        self.assertBetween(now, 3600, 3610)
        self.assertStartsWith(message, "rank 1 did not finish saving")

    def test_slow_rank_is_not_stuck_while_it_advances(self):
        found = verdict(lambda now: [{}, {"launched": min(now, 90) // 9}], missing=[1])
        self.assertEqual(found[0], 100)

    def test_frozen_rank_is_named_though_it_arrived_or_was_busy(self):
        for fields in ({}, {"busy": "compiling"}):
            now, message = verdict(lambda now, f=fields: [{}, {"beat": 0, **f}], missing=[])
            self.assertEqual(now, 10)
            self.assertStartsWith(message, "rank 1 stopped responding")

    def test_exit_counts_at_once_and_only_if_the_rank_is_missing(self):
        found = verdict(lambda now: [{}, {"exited": now >= 2}], missing=[1])
        self.assertEqual(found, (2, "rank 1 exited early, without reaching the step"))
        self.assertIsNone(verdict(lambda now: [{}, {"exited": True}, {}], missing=[2], until=9))

    def test_nobody_is_blamed_when_all_arrived(self):
        _, message = verdict(lambda now: [{}, {}], missing=[])
        self.assertStartsWith(message, "all ranks reached the step")


class FaultTest(absltest.TestCase):
    def test_is_one_harmless_line(self):
        self.assertEqual(str(Fault((3,), "raised E: a\n\x1b[2Jb")), "rank 3 raised E: a [2Jb")

    def test_many_ranks_are_counted(self):
        self.assertEndsWith(name_ranks(range(100)), "rank 6, rank 7 and 92 more")


if __name__ == "__main__":
    absltest.main()
