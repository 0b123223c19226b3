"""No interleaving of turns, decisions and faults repeats an effect or misinforms the model."""

import os
import signal
from collections import Counter
from itertools import count

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.effects import HOOK_NAMES, World
from support.processes import run_in_process

TOOL_FAULTS = ["timeout before", "timeout after", "refused", "interrupt"]
FAULTS = st.one_of(
    st.none(),
    st.tuples(st.just("tool"), st.lists(st.sampled_from([None, *TOOL_FAULTS]), max_size=3)),
    st.tuples(st.just("kill in tool"), st.sampled_from(["kill before", "kill after"])),
    st.tuples(st.sampled_from(["kill at event", "close stream"]), st.integers(1, 7)),
    st.tuples(st.sampled_from(["outage", "fallback"]), st.integers(0, 2)),
    st.tuples(st.sampled_from(HOOK_NAMES), st.integers(0, 2)),
)
INTENTS = st.lists(
    st.tuples(st.sampled_from(["pay", "pay", "ship", "look_up"]), st.integers(1, 2)),
    min_size=1,
    max_size=3,
)


class EffectsMachine(RuleBasedStateMachine):
    """One conversation on one journal. Each rule uses a new agent, as another process would."""

    def __init__(self, journal, log_path):
        super().__init__()
        self.world = World(log_path, journal)
        self.run_ids = []
        self.shown_calls = []
        """Every (run id, pending call) that a person has seen, stale ones included."""
        self.approved_repeats = set()
        self.edited_invoices = count(100)

    @rule(intents=INTENTS, fault=FAULTS, is_stubborn=st.booleans(), uses_scripts=st.booleans())
    def send_message(self, intents, fault, is_stubborn, uses_scripts):
        self.world.uses_scripts = uses_scripts
        self.world.is_model_stubborn = is_stubborn
        self.run_ids.append(run_id := f"run-{len(self.run_ids)}")
        question = ", ".join(f"{name} {invoice}" for name, invoice in intents)
        self._drive(fault, "run", question, run_id=run_id, conversation="c")

    @precondition(lambda self: self.run_ids)
    @rule(index=st.integers(0, 20), fault=FAULTS)
    def resume_run(self, index, fault):
        run_id = self.run_ids[-1 - index % len(self.run_ids)]
        self._drive(fault, "resume", run_id)

    @precondition(lambda self: self.shown_calls)
    @rule(index=st.integers(0, 20), fault=FAULTS)
    def approve_call(self, index, fault):
        run_id, call = self._select_call(index)
        if call.reason == "unknown_outcome":
            self.approved_repeats.add((run_id, call.id, call.name, call.args["invoice"]))
        self._drive(fault, "resume", run_id, approve=[call.id])

    @precondition(lambda self: self.shown_calls)
    @rule(index=st.integers(0, 20), fault=FAULTS)
    def edit_call(self, index, fault):
        run_id, call = self._select_call(index)
        args = {"invoice": next(self.edited_invoices)}
        self._drive(fault, "resume", run_id, approve={call.id: args})

    @precondition(lambda self: self.shown_calls)
    @rule(index=st.integers(0, 20), fault=FAULTS)
    def deny_call(self, index, fault):
        run_id, call = self._select_call(index)
        self._drive(fault, "resume", run_id, deny=[call.id])

    @invariant()
    def check_no_effect_is_repeated_without_approval(self):
        allowed_repeats = Counter(repeat[2:] for repeat in self.approved_repeats)
        for intent, effect_count in self.world.count_effects().items():
            assert effect_count <= 1 + allowed_repeats[intent], intent

    @invariant()
    def check_the_model_is_told_nothing_false(self):
        assert self.world.get_false_statements() == []

    def _select_call(self, index):
        return self.shown_calls[-1 - index % len(self.shown_calls)]

    def _drive(self, fault, method_name, argument, **options):
        run_id = options.get("run_id", argument)
        if fault and fault[0].startswith("kill"):
            exit_code = run_in_process(self.world.drive_run, fault, method_name, argument, options)
            assert exit_code in (0, -signal.SIGKILL)
        else:
            calls = self.world.drive_run(fault, method_name, argument, options)
            self.shown_calls += [(run_id, call) for call in calls]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_no_interleaving_repeats_an_effect_or_misinforms_the_model(database, tmp_path, request):
    server = request.getfixturevalue("postgres_server") if database == "postgresql" else None
    numbers = count()

    def create_machine():
        path = tmp_path / str(next(numbers))
        journal = server.create_journal_url() if server else path.with_suffix(".db")
        return EffectsMachine(journal, path)

    example_count = int(os.environ.get("STATE_MACHINE_EXAMPLES", 10 if server else 50))
    # Shrinking forks processes for minutes, and a failing sequence is short already.
    options = settings(max_examples=example_count, stateful_step_count=14, phases=[Phase.generate])
    run_state_machine_as_test(create_machine, settings=options)
