"""Prefetch, the one-kernel step, fusion, graphs and repetition change no bit of a model's logits."""

from dataclasses import replace

import pytest

from support.compare import assert_same_bits
from support.generation import Generation, Style, decode, tokens
from support.marks import slow
from support.models import DECODERS, TINY


def run(provider, folder, batch, prompt, **options):
    session = provider.open(folder, **options)
    generation = Generation(session, folder, Style.FIXED, batch, capacity=prompt + 8)
    return session, generation.feed(tokens(batch, prompt + 4), decode(prompt, 4))


def check_options(provider, folder, batch, prompt):
    default, want = run(provider, folder, batch, prompt)
    sessions = {}
    for option in ("prefetch", "persistent", "fusion", "graphs"):
        sessions[option], got = run(provider, folder, batch, prompt, **{option: 0})
        assert_same_bits(got, want, f"logits with {option}=0")
    assert_same_bits(run(provider, folder, batch, prompt)[1], want, "logits of a second run")

    assert any(("gemv_splitk_pf" if batch <= 8 else "gemm") in name for name in default.kernels())
    assert not any(name.endswith("_pf") for name in sessions["prefetch"].kernels())
    assert sessions["fusion"].launches() > default.launches()
    assert sessions["graphs"].stats["replays"] == 0 < default.stats["replays"]


# Each prompt has between 65 and 128 tokens, so that they share their kernels.
@pytest.mark.parametrize(
    ("batch", "prompt"),
    [(1, 70), (8, 9), *(slow(*case) for case in [(3, 23), (32, 3)])],
)
def test_options_change_no_bits(each_arch, decoder, batch, prompt):
    check_options(each_arch, decoder, batch, prompt)


def test_options_change_no_bits_of_an_unquantised_model(each_arch, seeded):
    check_options(each_arch, seeded(TINY, dense=True), 1, 5)


@pytest.mark.parametrize("name", ["llama-int4-fp16", "qwen3-int4-fp16"])
def test_options_change_no_bits_of_a_genai_export(each_arch, export, name):
    check_options(each_arch, export(name), 1, 70)


@pytest.mark.parametrize("name", DECODERS)
def test_a_fused_layer_decodes_in_five_launches(each_arch, seeded, name):
    shape, form = DECODERS[name]

    def launches(layers):
        folder = seeded(replace(shape, layers=layers), **form)
        session = each_arch.open(folder)
        generation = Generation(session, folder, Style.FIXED)
        generation.step(tokens(1, 1))
        before = session.launches()
        generation.step(tokens(1, 1))
        return session.launches() - before

    assert launches(3) - launches(2) == 5
