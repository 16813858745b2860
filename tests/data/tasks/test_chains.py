import collections

import pytest

from coconut_jax import CoconutError
from coconut_jax.data.tasks import chains, splits
from coconut_jax.data.tasks.question_graph import FACT


@pytest.mark.parametrize("hops", [[1, 2, 3, 4], [12]])
def test_the_answer_ends_the_persons_chain_and_no_position_reveals_it(hops):
    answer_indices, step_counts = collections.Counter(), set()
    for example in splits.generate(chains.create_sampler(hops), {"test": 600})["test"]:
        successors = {a: b for _, a, b in FACT.findall(example.question)}
        assert len(successors) == len(set(successors.values())) == 3 * max(hops)
        path = [example.question.split()[-1].rstrip(".")]
        while path[-1] in successors:
            path.append(successors[path[-1]])
        assert (tuple(path[1:]), path[-1]) == (example.steps, example.answer)
        answer_indices[list(successors.values()).index(example.answer) // max(hops)] += 1
        step_counts.add(len(example.steps))
    assert step_counts == set(hops)
    assert max(answer_indices.values()) < 240  # Of 600, in each third of the edges.


def test_more_hops_than_there_are_concepts_are_refused():
    with pytest.raises(CoconutError, match="at most 12, not 13"):
        chains.create_sampler([13])
