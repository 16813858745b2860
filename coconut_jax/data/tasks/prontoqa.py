"""ProntoQA (Saparov and He, 2023): is a statement true, given a fictional ontology?

The sentence templates, names and properties come from the original task. The generator and the
proof checker are this project's own.
"""

import collections
import dataclasses
import itertools
import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from coconut_jax.data.example import Example

PEOPLE = ("Alex", "Fae", "Max", "Polly", "Rex", "Sally", "Sam", "Stella", "Wren")
CONCEPTS = (
    *("brimpus", "dumpus", "gorpus", "grimpus", "impus", "jompus", "lempus", "lorpus", "numpus"),
    *("rompus", "shumpus", "sterpus", "tumpus", "vumpus", "wumpus", "yumpus", "zumpus"),
)
PROPERTIES = (
    *("aggressive", "amenable", "angry", "bitter", "blue", "bright", "brown", "cold"),
    *("discordant", "dull", "earthy", "fast", "feisty", "floral", "fruity", "happy", "hot"),
    *("kind", "large", "liquid", "loud", "luminous", "mean", "melodic", "metallic", "moderate"),
    *("muffled", "nervous", "opaque", "orange", "overcast", "rainy", "red", "shy", "slow"),
    *("small", "snowy", "sour", "spicy", "sunny", "sweet", "temperate", "transparent", "windy"),
    "wooden",
)
RULE_TEMPLATES = ("Every", "Each", "plural", "plural")
# Prefixes for more concept names than `CONCEPTS` has.
SYLLABLES = ("ba", "de", "fi", "ko", "mu", "na", "pe", "ti")


class Claim(NamedTuple):
    """A statement that a person, or every member of a concept, is a concept or has a property."""

    subject: str
    predicate: str
    negated: bool = False

    def to_sentence(self, template: str = "Every") -> str:
        """Returns the claim as a sentence. A rule's `template` is one of `RULE_TEMPLATES`."""
        negation = "not " if self.negated else ""
        article, plural = "", self.predicate
        if self.predicate.endswith("pus"):  # The predicate is a concept, not a property.
            article = "an " if self.predicate[0] in "aeiou" else "a "
            plural = f"{self.predicate}es"
        if template == "plural":
            return f"{self.subject.capitalize()}es are {negation}{plural}."
        subject = f"{template} {self.subject}" if self.subject.islower() else self.subject
        return f"{subject} is {negation}{article}{self.predicate}."


def sample_example(rng: random.Random, hops: int, is_true: bool) -> Example:
    """Samples an example whose proof applies `hops` rules and whose answer is `is_true`.

    The proof follows a chain of concepts, each with a distractor branch and a property. A concept
    outside the chain has the negation of the queried property.
    """
    concepts = rng.sample(_list_concept_names(2 * hops + 4), 2 * hops + 4)
    chain, branches = concepts[:hops], concepts[hops : 2 * hops]
    last_branch, other_concept, other_parent, decoy_concept = concepts[2 * hops :]
    person = rng.choice(PEOPLE)
    queried_property, *spare_properties = rng.sample(PROPERTIES, len(PROPERTIES))
    negated = rng.random() < 0.5

    proof_rules = _chain_rules(chain, queried_property, negated)
    # A reused property is always negated or never negated, so that no two rules contradict.
    signed_properties = itertools.cycle([(name, rng.random() < 1 / 3) for name in spare_properties])
    distractors = [
        *map(Claim, chain, branches),
        *(
            Claim(concept, *next(signed_properties))
            for concept in (*chain[:-1], *branches, other_concept)
        ),
        Claim(chain[-1], last_branch),
        Claim(other_concept, other_parent),
        Claim(decoy_concept, queried_property, not negated),
    ]
    rules = _format_rules(rng, proof_rules + distractors)
    facts = [Claim(person, concept) for concept in rng.sample([chain[0], other_concept], 2)]
    return _build_example(rng, rules, facts, person, proof_rules, is_true)


def sample_balanced(rng: random.Random, hops: int, is_true: bool) -> Example:
    """Samples an example that has no shortcut, with `hops` rules and the answer `is_true`.

    Two people start chains of the same shape, which end in a property and in its negation. The
    queried person is chosen uniformly at random, so any heuristic that ignores the person has 50%
    accuracy.
    """
    # The concepts at the other indices get a property instead of a branch.
    branch_indices = rng.sample(range(hops), (hops + 1) // 2)
    concept_count = 2 * (hops + len(branch_indices))
    concepts = iter(rng.sample(_list_concept_names(concept_count), concept_count))
    queried_property, *spare_properties = rng.sample(PROPERTIES, len(PROPERTIES))
    signed_properties = itertools.cycle([(name, rng.random() < 1 / 3) for name in spare_properties])
    people, chains, distractors = rng.sample(PEOPLE, 2), [], []
    for negated in (False, True):
        chain = list(itertools.islice(concepts, hops))
        chains.append(_chain_rules(chain, queried_property, negated))
        distractors += [
            Claim(concept, next(concepts))
            if index in branch_indices
            else Claim(concept, *next(signed_properties))
            for index, concept in enumerate(chain)
        ]
    rules = _format_rules(rng, [*chains[0], *chains[1], *distractors])
    facts = [Claim(people[i], chains[i][0].subject) for i in rng.sample(range(2), 2)]
    person_index = rng.randrange(2)
    return _build_example(rng, rules, facts, people[person_index], chains[person_index], is_true)


def sample_terse(rng: random.Random, hops: int, is_true: bool) -> Example:
    """Samples a balanced example with terse steps, which name only their predicate.

    For example, the steps are "wumpus.", ..., "not shy.".
    """
    example = sample_balanced(rng, hops, is_true)
    step_claims = (_parse_claims(step)[0] for step in example.steps)
    steps = tuple(f"{'not ' if claim.negated else ''}{claim.predicate}." for claim in step_claims)
    return dataclasses.replace(example, steps=steps)


def sample_terse_and_shorter(rng: random.Random, hops: int, is_true: bool) -> Example:
    """Samples a terse example with 1 to `hops` hops, to train a tiny model.

    Such a model first learns to look up a rule from the short proofs.
    """
    return sample_terse(rng, rng.randint(1, hops), is_true)


def _chain_rules(chain: list[str], queried_property: str, negated: bool) -> list[Claim]:
    """Returns the rules that lead along the concepts of `chain` to `queried_property`."""
    return [*map(Claim, chain, chain[1:]), Claim(chain[-1], queried_property, negated)]


def _format_rules(rng: random.Random, rules: list[Claim]) -> dict[Claim, str]:
    return {rule: rule.to_sentence(rng.choice(RULE_TEMPLATES)) for rule in rules}


def _build_example(
    rng: random.Random,
    rules: dict[Claim, str],
    facts: list[Claim],
    person: str,
    proof_rules: list[Claim],
    is_true: bool,
) -> Example:
    """Builds the example. `proof_rules` lead from a fact about `person` to the queried property."""
    sentences = rng.sample(list(rules.values()), len(rules))
    sentences += [fact.to_sentence() for fact in facts]
    steps = [f"{Claim(person, rule.subject).to_sentence()} {rules[rule]}" for rule in proof_rules]
    conclusion = proof_rules[-1]._replace(subject=person)
    query = conclusion._replace(negated=conclusion.negated == is_true)
    return Example(
        question=f"{' '.join(sentences)} True or false: {query.to_sentence()}",
        steps=(*steps, conclusion.to_sentence()),
        answer=str(is_true),
    )


def generate(
    hops: int,
    sizes: Mapping[str, int],
    seed: int = 0,
    sampler: Callable[[random.Random, int, bool], Example] = sample_example,
) -> dict[str, list[Example]]:
    """Returns splits of the given `sizes`, with no duplicate question and 50% "True" answers."""
    seen: set[str] = set()

    def generate_unique(split: str, size: int) -> Iterator[Example]:
        rng = random.Random(f"{seed} {split}")
        for i in rng.sample(range(size), size):
            while (example := sampler(rng, hops, i % 2 == 0)).question in seen:
                pass
            seen.add(example.question)
            yield example

    return {split: list(generate_unique(split, size)) for split, size in sizes.items()}


def _list_concept_names(count: int) -> list[str]:
    """Returns at least `count` concept names: `CONCEPTS`, then those with syllable prefixes."""
    prefixes = (
        "".join(p) for n in itertools.count() for p in itertools.product(SYLLABLES, repeat=n)
    )
    names = (prefix + concept for prefix in prefixes for concept in CONCEPTS)
    return list(itertools.islice(names, max(count, len(CONCEPTS))))


CLAIM_SENTENCE = re.compile(
    r"(?:(?:Every|Each) (?P<each>\w+) is|(?P<all>\w+pus)es are|(?P<person>[A-Z]\w+) is)"
    r" (?P<negation>not )?(?:an? (?P<singular>\w+pus)|(?P<plural>\w+pus)es|(?P<property>\w+))\."
)


def find_proof_error(example: Example) -> str | None:
    """Returns the first error in the proof or answer of `example`, or None. Uses only its text."""
    context, _, query_text = example.question.partition(" True or false: ")
    try:
        premises, (query,) = _parse_claims(context), _parse_claims(query_text)
        proof = _parse_claims(" ".join(example.steps))
    except ValueError as error:
        return f"the text cannot be parsed: {error}"
    if not proof or proof[0] not in premises or proof[0].subject != query.subject:
        return "the proof does not start from a fact about the person"
    if len(proof) % 2 == 0:
        return "the proof does not end in a conclusion"
    for fact, rule, conclusion in zip(proof[::2], proof[1::2], proof[2::2], strict=False):
        if rule not in premises:
            return f"{rule.to_sentence()!r} is not a premise"
        applies = not fact.negated and fact.predicate == rule.subject
        if not applies or conclusion != rule._replace(subject=query.subject):
            return f"{conclusion.to_sentence()!r} does not follow"
    if proof[-1].predicate != query.predicate:
        return "the proof does not end at the queried property"
    if (query.predicate, not proof[-1].negated) in _compute_entailments(premises, query.subject):
        return "the negation of the conclusion also follows"
    if example.answer != str(proof[-1] == query):
        return "the answer does not match the proof"
    return None


class RuleChoice(NamedTuple):
    """A question, viewed as a choice between the two rules that mention the queried property."""

    premises: list[Claim]
    query: Claim
    correct: Claim  # The rule that applies to the person.
    wrong: Claim


def parse_rule_choice(example: Example) -> RuleChoice | None:
    """Parses `example` as a `RuleChoice`, or returns None if it is not such a ProntoQA question."""
    context, _, query_text = example.question.partition(" True or false: ")
    try:
        premises, (query,) = _parse_claims(context), _parse_claims(query_text)
    except ValueError:
        return None
    rules = {claim.negated: claim for claim in premises if claim.predicate == query.predicate}
    if len(rules) < 2 or example.answer not in ("True", "False"):
        return None
    negated = query.negated == (example.answer == "True")
    return RuleChoice(premises, query, rules[negated], rules[not negated])


def _parse_claims(text: str) -> list[Claim]:
    """Parses each sentence of `text`. Raises `ValueError` if some text matches no template."""
    if unparsed := CLAIM_SENTENCE.sub("", text).strip():
        raise ValueError(repr(unparsed[:40]))
    return [
        Claim(
            subject=match["person"] or (match["each"] or match["all"]).lower(),
            predicate=match["singular"] or match["plural"] or match["property"],
            negated=bool(match["negation"]),
        )
        for match in CLAIM_SENTENCE.finditer(text)
    ]


def _compute_entailments(premises: list[Claim], person: str) -> set[tuple[str, bool]]:
    """Returns every (predicate, negated) pair that `premises` entail about `person`."""
    predicates_by_subject = collections.defaultdict(set)
    for claim in premises:
        predicates_by_subject[claim.subject].add((claim.predicate, claim.negated))
    entailed, frontier = set(), predicates_by_subject[person]
    while frontier:
        entailed |= frontier
        concepts = [name for name, negated in frontier if not negated]
        frontier = {pair for name in concepts for pair in predicates_by_subject[name]} - entailed
    return entailed
