"""The token tree against the plainest possible computation: one full forward pass for each episode."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from rollouts.episode import Tokens, TokenSpan
from trainer.layouts import tree as tree_layout
from trainer.layouts.choice import choose_layout
from trainer.layouts.flat import FlatLayout
from trainer.layouts.tree import TreeLayout
from trainer.losses import grpo_loss
from trainer.onednn import use_onednn
from trainer.sampler import Prompt, sample
from trainer.tree import TokenTree, cut_into_trees
from trainer.update import Sample, backward

VOCABULARY = 40
TEMPERATURE = 0.7


def build(kind="llama", **extra):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    config = AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=1, **sizes | extra
    )
    return AutoModelForCausalLM.from_config(config).eval()


def with_adapter(model):
    get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    return model.eval()


def batch():
    """Two tasks that share a system prompt. Siblings share turns, and two are the same but for their sign."""
    system, first, second, result = [2, 3, 4, 5], [6, 7], [8, 9, 10], [30, 31, 32]
    played = [
        (first, [([11, 12, 13], 1.0), ([14, 15], 0.5)]),
        (first, [([11, 12, 13], -1.0), ([14, 15], -2.0)]),
        (first, [([11, 12, 13], 0.3), ([16], 0.0), ([17, 18], -0.7)]),
        (first, [([11, 19], -0.4)]),
        (second, [([11, 12, 13], 0.9), ([20, 21], 0.2)]),
        (second, [([22], -0.6)]),
    ]
    samples = []
    for task, turns in played:
        tokens, advantages = Tokens(ids=system + task), []
        for turn, (ids, advantage) in enumerate(turns):
            tokens.ids += result if turn else []
            tokens.spans.append(TokenSpan(turn=turn, start=len(tokens.ids), logprobs=[0.0] * len(ids)))
            tokens.ids += ids
            advantages += [advantage] * len(ids)
        samples.append(Sample(tokens, advantages))
    return samples


def plain_logprobs(model, ids, positions):
    logprobs = (model(input_ids=torch.tensor([ids])).logits[0] / TEMPERATURE).log_softmax(-1)
    return torch.stack([logprobs[position - 1, ids[position]] for position in positions])


def take_gradient(model):
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    model.zero_grad()
    return gradient


def plain_gradient(model, samples):
    """Of minus the mean of advantage times logprob, over the sampled tokens alone."""
    terms = [
        torch.tensor(one.advantages) * plain_logprobs(model, one.tokens.ids, one.tokens.sampled_positions)
        for one in samples
    ]
    (-torch.cat(terms).mean()).backward()
    return take_gradient(model)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2"])
@pytest.mark.parametrize("layout", [TreeLayout, FlatLayout])
def test_logprobs_equal_the_plain_computation(kind, layout):
    model, episodes = build(kind), [one.tokens for one in batch()]
    for tokens, found in zip(episodes, layout(model).logprobs(episodes, TEMPERATURE), strict=True):
        torch.testing.assert_close(
            found, plain_logprobs(model, tokens.ids, tokens.sampled_positions), atol=2e-5, rtol=0
        )


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize(
    ("layout", "budget"), [(TreeLayout, 1000), (TreeLayout, 22), (TreeLayout, 1), (FlatLayout, 1)]
)
def test_the_gradient_equals_the_plain_one_for_any_micro_batch_size(adapter, layout, budget, monkeypatch):
    monkeypatch.setattr(tree_layout, "HEAD_CHUNK", 5)
    model = with_adapter(build()) if adapter else build()
    expected = plain_gradient(model, batch())
    use_onednn(model)
    metrics = backward(layout(model), batch(), TEMPERATURE, budget)
    assert expected.norm() > 0.1
    torch.testing.assert_close(take_gradient(model), expected, atol=2e-5, rtol=1e-4)
    assert metrics["trained_tokens"] == 24


def test_each_distinct_prefix_is_computed_once():
    layout, episodes = TreeLayout(build()), [one.tokens for one in batch()]
    layout.logprobs(episodes, 1.0)
    assert layout.tokens_computed == len(
        {tuple(one.ids[:end]) for one in episodes for end in range(1, len(one.ids))}
    )


def test_clipping_depends_on_the_sign_of_the_advantage():
    ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]), torch.tensor([2.0, -2.0, 2.0, -2.0, 1.0])
    found = grpo_loss(ratios.log(), torch.zeros(5), advantages)
    assert found.tolist() == pytest.approx([-2.4, 3.0, -1.0, 1.6, -1.1])


def converse(layout, turns=3):
    """Episodes of several turns, each as its ids, its sampled positions and their logprobs."""
    decoder = layout.decoder()
    episodes = {key: ([2, 3, 4] + [5] * (key % 2), [], []) for key in range(6)}
    rngs = {key: random.Random(key // 2) for key in episodes}
    for turn in range(turns):
        playing = [key for key in episodes if key >= turn]
        prompts = {
            key: Prompt(episodes[key][0], 5, rngs[key], lambda ids: ids[-1] % 4 == 0) for key in playing
        }
        for key, completion in sample(decoder, prompts, TEMPERATURE).items():
            ids, positions, logprobs = episodes[key]
            positions += range(len(ids), len(ids) + len(completion.ids))
            ids += completion.ids + [30, 31][: key % 3]
            logprobs += completion.logprobs
    return list(episodes.values())


@pytest.mark.parametrize(
    ("kind", "extra", "chosen"),
    [
        ("llama", {}, "tree"),
        ("qwen3", {}, "tree"),
        ("gpt2", {}, "tree"),
        ("mistral", {"sliding_window": 4}, "flat"),
        ("gemma2", {"sliding_window": 4}, "flat"),
        ("granite", {"logits_scaling": 4.0}, "flat"),
    ],
)
def test_sampled_logprobs_are_the_models_own_in_the_layout_chosen_for_it(kind, extra, chosen, monkeypatch):
    monkeypatch.setattr(tree_layout, "PREFILL_CHUNK", 3)
    model = build(kind, **extra)
    layout, objection = choose_layout(model, max_context=100)
    assert (layout.name, bool(objection)) == (chosen, chosen == "flat")
    for ids, positions, logprobs in converse(layout):
        assert logprobs == pytest.approx(plain_logprobs(model, ids, positions).tolist(), abs=1e-4)


def test_the_tree_samples_what_the_flat_layout_does_with_less_work():
    model = build()
    tree, flat = TreeLayout(model), FlatLayout(model)
    played = converse(tree)
    assert [ids for ids, *_ in played] == [ids for ids, *_ in converse(flat)]
    prefixes = {tuple(ids[:end]) for ids, positions, _ in played for end in range(1, positions[-1] + 1)}
    assert tree.tokens_computed == len(prefixes) < flat.tokens_computed


def test_tokens_are_drawn_from_the_whole_tempered_distribution():
    model, count = build(), 20_000
    prompts = {key: Prompt([2, 3], 1, random.Random(key), lambda ids: False) for key in range(count)}
    drawn = torch.tensor([one.ids[0] for one in sample(TreeLayout(model).decoder(), prompts, 2.0).values()])
    expected = (model(input_ids=torch.tensor([[2, 3]])).logits[0, -1] / 2.0).softmax(-1) * count
    chi_squared = ((drawn.bincount(minlength=VOCABULARY) - expected) ** 2 / expected).sum()
    assert chi_squared < 72  # the 99.9th percentile, with 39 degrees of freedom


SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=12)


@settings(derandomize=True, deadline=None)
@given(SEQUENCES, st.integers(0, 20))
def test_a_node_sees_exactly_its_own_prefix(sequences, start):
    tree = TokenTree()
    paths = [tree.add(sequence) for sequence in sequences]
    start = min(start, len(tree) - 1)
    rows = tree.visibility(start, len(tree))
    for sequence, path in zip(sequences, paths, strict=True):
        for depth, node in enumerate(path):
            assert tree.depths[node] == depth
            if node >= start:
                assert [tree.tokens[seen] for seen in rows[node - start].nonzero()[0]] == sequence[
                    : depth + 1
                ]


@settings(derandomize=True, deadline=None)
@given(SEQUENCES, st.integers(8, 30))
def test_cut_trees_hold_every_sequence_once_within_the_budget(sequences, budget):
    batches = cut_into_trees(sequences, budget)
    assert sorted(index for one in batches for index in one) == list(range(len(sequences)))
    for one in batches:
        assert (
            len({tuple(sequences[i][: end + 1]) for i in one for end in range(len(sequences[i]))}) <= budget
        )
