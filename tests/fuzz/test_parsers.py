"""A few seeded mutations for every parser. `make fuzz` is the long campaign."""

import random

import pytest

from rollouts import plugins
from tests.fuzz import growth, oracles, seeds
from tests.fuzz.mutations import mutated
from tests.fuzz.targets import TARGETS
from tests.support.seeded import examples

NAMES = [pytest.param(one, marks=[pytest.mark.slow] * one.startswith("gateway")) for one in TARGETS]


@pytest.mark.parametrize("name", NAMES)
def test_a_parser_takes_its_seeds_and_answers_or_refuses_their_mutations(name):
    target, rng = TARGETS[name], random.Random(name)
    for seed in target.seeds:
        target.read(seed)
    for _ in range(examples(60)):
        data = mutated(rng.choice(target.seeds), target.seeds, rng)
        try:
            target(data)
        except Exception as error:
            pytest.fail(f"{error!r} for {data[:3000]!r}")


def test_every_format_has_a_seed_that_it_reads_whole():
    """Mutations of a seed that is already a bad record would get no further than it does."""
    good = [*seeds.TRANSCRIPTS, *seeds.CONTAINERS, *seeds.RUN_FILES]
    files = [file for seed in good for file in oracles.surveys_of(seed)]
    assert [(file.reader.name, file.problems) for file in files if file.problems or not file.episodes] == []
    assert sorted({file.reader.name for file in files}) == plugins.names("format")


def test_every_trap_belongs_to_a_target():
    assert growth.TRAPS.keys() <= TARGETS.keys()
