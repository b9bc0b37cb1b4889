import random
from itertools import product

import pytest

from proposers.training.online.split import MIN_GROUPS, HeldOutSplit
from tests.support.learning import plain_sample


def words(count, seed):
    return random.Random(repr(seed)).choices(range(50_000), k=count)


def edited(tokens, assign):
    return [*tokens[:assign], 60_000 + assign, *tokens[assign + 1 :]]


def assign(split, prompts):
    return split.assign([plain_sample(prompt) for prompt in prompts])


def groups(placed):
    return {prompt.group for prompt in placed}


def set_aside(placed):
    return sum(group.set_aside for group in groups(placed))


@pytest.mark.parametrize("instructions", [1, 5, 10])
def test_a_fifth_is_set_aside_although_requests_share_long_instructions(instructions):
    placed = assign(
        HeldOutSplit(), [words(300, i % instructions) + words(15, ("own", i)) for i in range(160)]
    )
    assert len(groups(placed)) == 160 and set_aside(placed) in (31, 32, 33)
    kinds = {i % instructions for i, prompt in enumerate(placed) if prompt.group.set_aside}
    assert len(kinds) >= 0.8 * instructions


def test_a_new_instruction_is_recognised_among_many_older_requests():
    split = HeldOutSplit()
    assign(split, [words(100, "old") + words(15, i) for i in range(400)])
    assert len(groups(assign(split, [words(300, "new") + words(15, -i) for i in range(1, 25)]))) == 24


@pytest.mark.parametrize("batch", [24, 160])
def test_near_duplicates_under_one_instruction_are_one_group(batch):
    split, sentences = HeldOutSplit(), [words(24, i) for i in range(40)]
    variants = [lambda s: s, lambda s: edited(s, 9), lambda s: [*s, 7, 8], lambda s: s]
    prompts = [words(200, "translate") + vary(sentence) for vary in variants for sentence in sentences]
    placed = [own for first in range(0, 160, batch) for own in assign(split, prompts[first : first + batch])]
    assert len(groups(placed)) == 40 and set_aside(placed) == 8
    assert all(len(groups(placed[i::40])) == 1 for i in range(40))


@pytest.mark.parametrize(("goods", "complaints"), [(20, 8), (12, 16), (24, 24), (8, 40)])
def test_requests_from_a_template_leave_enough_for_a_trial(goods, complaints):
    pairs = random.Random(0).choices(list(product(range(goods), range(complaints))), k=160)
    prompts = [words(80, "help") + words(2, ("good", g)) + words(14, c) + words(5, "end") for g, c in pairs]
    placed = assign(HeldOutSplit(), prompts)
    assert sum(group.set_aside for group in groups(p for p in placed if p.unseen)) >= MIN_GROUPS
    assert sum(not prompt.group.set_aside for prompt in placed) >= 100


def test_one_that_comes_to_resemble_the_training_side_is_no_longer_scored():
    split, texts = HeldOutSplit(), [words(60, i // 2) + words(25, ("own", i)) for i in range(60)]
    placed = assign(split, texts)
    assert len(groups(placed)) == 60
    pair = next(i for i in range(0, 60, 2) if set_aside(placed[i : i + 2]) == 1)
    (between,) = assign(split, [texts[pair][:60]])
    assert not between.group.set_aside
    assert [p.unseen for p in placed[pair : pair + 2]] == [
        not p.group.set_aside for p in placed[pair : pair + 2]
    ]


def test_one_that_resembles_two_groups_makes_them_one():
    split, texts = HeldOutSplit(), [words(60, i // 2) + words(25, ("own", i)) for i in range(60)]
    placed = assign(split, texts)
    pair = next(i for i in range(0, 60, 2) if not set_aside(placed[i : i + 2]))
    placed[pair + 1].group.trained_on = True
    three = [*placed[pair : pair + 2], *assign(split, [texts[pair][:60]])]
    assert len(groups(three)) == 1 and not any(prompt.unseen for prompt in three)


def test_what_was_trained_on_is_remembered_without_its_lessons_but_within_a_bound():
    split, texts = HeldOutSplit(max_prompts=50), [words(30, i) for i in range(80)]
    for prompt in assign(split, texts):
        prompt.group.trained_on = not prompt.group.set_aside
    later = assign(split, [edited(text, 12) for text in texts])
    assert all(prompt.unseen for prompt in later[:30])
    assert all(prompt.unseen == prompt.group.set_aside for prompt in later[30:])


def test_long_answers_that_have_lost_their_prompts_are_told_apart():
    samples = [plain_sample([13], words(100, i), cut_tokens=900) for i in range(20)]
    assert len(groups(HeldOutSplit().assign(samples))) == 20
