"""Random lives of a data folder, against dictionaries and brute force."""

import itertools
import shutil
from collections import Counter

import hypothesis
from hypothesis import strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import veildex
from reliability.harness import SEED, amount, assert_no_garbage, report, state_of
from reliability.model import Workload, assert_answers, contents


def test_any_run_of_writes_agrees_with_the_model(tmp_path, small):
    seen, paths = Counter(), (tmp_path / str(number) for number in itertools.count())

    class Folder(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.folder, self.workload = next(paths), Workload(0)
            self.db = veildex.open(self.folder)

        @initialize(seed=strategies.integers(0, 1 << 32))
        def start(self, seed):
            self.workload = Workload(seed)
            self.write(["create", "enrol_many"])

        @rule(end=strategies.sampled_from(["cancel_renewal", "renew", "finish_renewal"]))
        def renew(self, end):
            self.write(["begin_renewal", end])

        @rule(kinds=strategies.lists(strategies.sampled_from(Workload.WEIGHTS), min_size=1, max_size=8))
        def write(self, kinds):
            for kind in kinds:
                if step := self.workload.plan(kind):
                    self.workload.do(self.db, step)
                    self.workload.settle(contents(self.db))
                    seen[kind] += 1
            assert_answers(self.db, self.workload.world, self.workload.acknowledged)
            for _, each in (each for g in state_of(self.db).galleries.values() for each in g.segments()):
                shapes = {"tail": not each.block, "dead rows": each.dead_count}
                shapes |= {"tree": each.block.tree, "map": each.block.mapping} if each.block else {}
                seen.update(shape for shape, has in shapes.items() if has)

        @rule(how=strategies.sampled_from(["reopen", "restore"]))
        def start_again(self, how):
            if how == "restore":
                self.db.backup(backup := next(paths))
            self.db.close()
            if how == "restore":
                shutil.rmtree(self.folder)
                veildex.restore(backup, self.folder)
                backup.unlink()
            self.db = veildex.open(self.folder)
            self.workload.verify(self.db)
            seen[how] += 1

        def teardown(self):
            with self.db:
                assert self.db.check() == []
                assert_no_garbage(self.db, self.folder)
            shutil.rmtree(self.folder)
            seen["runs"] += 1

    # What Hypothesis draws changes with its version, so one plain run makes sure of every kind of write.
    plain = Folder()
    plain.start(SEED)
    for turn in range(50):
        if not (unseen := [kind for kind in Workload.KINDS if not seen[kind]]):
            break
        plain.write(["create", "enrol_many", *(["begin_renewal"] * (turn % 2)), *unseen, "finish_renewal"])
    plain.teardown()

    settings = hypothesis.settings(
        max_examples=amount(20, 600),
        stateful_step_count=30,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(hypothesis.seed(SEED)(Folder), settings=settings)
    report(
        "model",
        writes=sum(seen[kind] for kind in Workload.KINDS),
        **{n: seen[n] for n in ("runs", "reopen", "restore")},
    )
    assert {*Workload.KINDS, "tail", "dead rows", "tree", "map", "reopen", "restore"} <= seen.keys()
