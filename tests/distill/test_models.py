import copy
import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from satlab.distill.models.audit import audit_translator
from satlab.distill.models.decoding import translate
from satlab.distill.models.splicing import replaced_modules, splice, translation_targets
from satlab.distill.models.students import build_students
from satlab.distill.models.translator import Stream, Translator
from satlab.distill.pairs.words import END, PAD, START
from satlab.distill.scoring import count_params
from satlab.model import Cache
from tests.distill.helpers import SHAPE, STUDENTS, WORDS, plan_of, sentences, shaken, translator

EXACT = {"rtol": 1e-10, "atol": 1e-10}
SOURCE, TARGET = sentences(5, 2, 4), sentences(3, 6, 1, seed=1)
PAPER_COUNTS = {
    "student.method=alr": (339_275, 659_350, 10_261_600, 40_988_800),
    "student.method=alrr": (339_275, 659_350, 10_261_600, 40_988_800),
    "student.method=elr": (339_275, 659_350, 10_261_600, 40_988_800),
    "student.method=aslr": (11_633_600, 23_158_400, 46_208_000, 92_307_200),
    "student.sites=decoder": (176_203, 339_478, 5_237_728, 20_912_128),
    "student.sites=cross student.cross=paper": (992_150, 1_952_300, 30_756_800, 122_931_200),
}


@pytest.mark.parametrize("student", PAPER_COUNTS)
def test_counts_are_the_papers(student):
    for size, expected in zip(("xs", "s", "m", "l"), PAPER_COUNTS[student], strict=True):
        (shape,) = plan_of("pairs=iwslt2017", student, f"student.size={size}").students
        with torch.device("meta"):
            built = build_students(shape, 0)
        assert shape.params_per_layer == count_params(built["0"]) == expected
        assert shape.params == count_params(built) == 6 * expected


def test_the_replaced_attention_has_the_papers_count():
    attend = Translator(plan_of("pairs=iwslt2017").config.teacher, 5, 5, 0).encoder[0].own
    assert count_params(attend.heads) + count_params(attend.out) == 66_048


def as_torchs(model):
    def dense(name, own):
        return {f"{name}.weight": own.weight.T, f"{name}.bias": own.bias}

    def norm(name, own):
        return {f"{name}.weight": own.gain, f"{name}.bias": own.bias}

    state = norm("encoder.norm", model.encoder_norm) | norm("decoder.norm", model.decoder_norm)
    for side, n in product(("encoder", "decoder"), range(2)):
        layer, at = getattr(model, side)[n], f"{side}.layers.{n}"
        attends = {
            "self_attn": layer.own,
            **({"multihead_attn": layer.cross} if layer.cross else {}),
        }
        for name, attend in attends.items():
            three = attend.heads.q, attend.heads.k, attend.heads.v
            state[f"{at}.{name}.in_proj_weight"] = torch.cat([linear.weight.T for linear in three])
            state[f"{at}.{name}.in_proj_bias"] = torch.cat([linear.bias for linear in three])
            state |= dense(f"{at}.{name}.out_proj", attend.out)
        for number, own in enumerate([*(a.norm for a in attends.values()), layer.ffn[0]], start=1):
            state |= norm(f"{at}.norm{number}", own)
        state |= dense(f"{at}.linear1", layer.ffn[1]) | dense(f"{at}.linear2", layer.ffn[3])
    theirs = nn.Transformer(8, 2, 2, 2, 16, 0.0, batch_first=True, norm_first=True).double()
    theirs.load_state_dict(state)
    return theirs


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_the_teacher_and_its_smoothed_loss_are_torchs():
    model, wave = translator(), (math.sin, math.cos)
    positions = [[wave[i % 2](t / 1e4 ** (i // 2 * 2 / 8)) for i in range(8)] for t in range(6)]
    positions = torch.tensor(positions, dtype=torch.float64)
    states = as_torchs(model)(
        model.source_embedding[SOURCE] * math.sqrt(8) + positions[:5],
        model.target_embedding[F.pad(TARGET[:, :-1], (1, 0), value=START)] * math.sqrt(8)
        + positions,
        tgt_mask=torch.ones(6, 6, dtype=torch.bool).triu(1),
        src_key_padding_mask=SOURCE == PAD,
        memory_key_padding_mask=SOURCE == PAD,
    )
    real = TARGET != PAD
    assert_close(model(SOURCE, TARGET)[real], states[real], **EXACT)
    logits = states[real] @ model.target_embedding.T
    theirs = F.cross_entropy(logits, TARGET[real], label_smoothing=0.1, reduction="sum")
    ours = model.losses(SOURCE, TARGET, 0.1).objective
    assert_close(ours, theirs, **EXACT)
    tables = model.source_embedding, model.target_embedding
    assert_close(torch.autograd.grad(ours, tables), torch.autograd.grad(theirs, tables), **EXACT)


def naive(net, *blocks):
    """g of one sentence's rows, each block padded with zeros to six."""

    def norm(v, own):
        return (v - v.mean()) / (v.var(correction=0) + 1e-5).sqrt() * own.gain + own.bias

    flat = torch.cat([F.pad(rows, (0, 0, 0, 6 - len(rows))).flatten() for rows in blocks])
    hidden = norm(flat, net.input_norm) @ net.first.weight + net.first.bias
    return (
        norm(torch.where(hidden > 0, hidden, 0.01 * hidden), net.hidden_norm) @ net.second.weight
        + net.second.bias
    )


def student_and_inputs(overrides):
    (shape,) = plan_of(*SHAPE, "student.hidden=5", overrides).students
    x, memory = torch.randn(2, 3, 5, 8, generator=torch.Generator().manual_seed(0)).double() + 0.5
    stream = Stream(sentences(3, 5, 1) != PAD, 0, memory, SOURCE != PAD)
    sources = [
        [m[real]] * (shape.site == "cross") for m, real in zip(memory, SOURCE != PAD, strict=True)
    ]
    return shaken(build_students(shape, 0)["1"]), x, stream, sources


@pytest.mark.parametrize("site", ["decoder", "cross"])
def test_running_sums_and_their_cache_equal_a_pass_for_each_position(site):
    student, x, stream, sources = student_and_inputs(f"student.sites={site}")
    passes = [naive(student.net, *sources[b], x[b, : t + 1]) for b in range(3) for t in range(5)]
    expected, cache = torch.stack(passes).view(3, 5, 8), {}
    assert_close(student(x, stream, None), expected, **EXACT)
    steps = [student(x[:, t : t + 1], stream._replace(start=t), cache) for t in range(5)]
    assert_close(torch.cat(steps, dim=1), expected, **EXACT)


def test_a_document_is_read_with_earlier_ones_zeroed():
    student, x, *_ = student_and_inputs("student.sites=decoder")
    first = torch.tensor([[0, 0, 2, 2, 4]]).expand(3, -1)
    expected = [
        naive(student.net, F.pad(x[1, at : t + 1], (0, 0, at, 0)))
        for t, at in enumerate(first[0].tolist())
    ]
    assert_close(student.within_documents(x, first)[1], torch.stack(expected), **EXACT)


@pytest.mark.parametrize("overrides", [STUDENTS[0], STUDENTS[2], STUDENTS[-1]])
def test_a_whole_student_reads_and_writes_real_rows_only(overrides):
    student, x, stream, sources = student_and_inputs(overrides)
    for row, real, own, found in zip(
        x, stream.real, sources, student(x, stream, None), strict=True
    ):
        heads = [naive(net, *own, row[real]).view(6, -1) for net in student.nets]
        assert_close(found, torch.cat(heads, dim=1)[:5] * real[:, None], **EXACT)


def error_on_the_identity(hidden):
    """Its rows are normalised, since the student's first norm drops a sentence's mean and scale."""
    (shape,) = plan_of(*SHAPE, "student.method=alrr", f"student.hidden={hidden}").students
    student, generator = build_students(shape, 0)["0"], torch.Generator().manual_seed(0)

    def error(count):
        x = F.layer_norm(torch.randn(count, 6, 8, generator=generator), [8])
        real = torch.arange(6) < torch.randint(2, 7, (count, 1), generator=generator)
        return (student(x, Stream(real), None) - x)[real].square().mean()

    optimizer = torch.optim.Adam(student.parameters(), fused=True)
    for rate in torch.linspace(0.03, 0, 300).tolist():
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        error(128).backward()
        optimizer.step()
    return error(2000).item()


def test_a_student_as_wide_as_its_input_fits_the_identity_and_a_narrow_one_cannot():
    assert error_on_the_identity(hidden=48) < 0.01
    assert error_on_the_identity(hidden=12) > 0.5


class Replay(nn.Module):
    def __init__(self, target):
        super().__init__()
        self.target = target

    def forward(self, *_):
        return self.target


@pytest.mark.parametrize("overrides", STUDENTS)
def test_the_teachers_own_block_as_the_student_changes_nothing(overrides):
    teacher, (shape,) = translator(), plan_of(*SHAPE, overrides).students
    targets, own = (
        translation_targets(teacher, shape, SOURCE, TARGET),
        replaced_modules(teacher, shape),
    )
    for layer, wanted in targets.items():
        assert torch.equal(wanted.answer(own[layer]), wanted.target)
    perfect = {layer: Replay(wanted.target) for layer, wanted in targets.items()}
    untrained = shaken(build_students(shape, 0))
    for students, is_same in ((perfect, True), (untrained, False), (copy.deepcopy(own), True)):
        splice(model := copy.deepcopy(teacher), shape, students)
        assert torch.equal(model(SOURCE, TARGET), teacher(SOURCE, TARGET)) == is_same
    assert translate(model, SOURCE, 6, beam=2) == translate(teacher, SOURCE, 6, beam=2)


def test_each_method_learns_its_own_stretch_of_the_layer():
    teacher = translator()
    alr, alrr, elr = (
        translation_targets(
            teacher, plan_of(*SHAPE, f"student.method={m}").students[0], SOURCE, TARGET
        )["1"]
        for m in ("alr", "alrr", "elr")
    )
    u, x, same_x = (wanted.answer(lambda given, *_: given) for wanted in (alr, alrr, elr))
    layer = teacher.encoder[1]
    assert_close((u, same_x), (layer.own.norm(x), x))
    assert_close(alrr.target, x + layer.own.out(alr.target))
    assert_close(elr.target, alrr.target + layer.ffn(alrr.target))


def next_log_probs(model, source, prefix):
    source = source[None, source != PAD]
    states = model.decode(torch.tensor([[START, *prefix]]), model.encode(source), source != PAD)
    return model.logits(states[0, -1]).log_softmax(-1)


MODELS = ["student.sites=none", "student.sites=all", "student.sites=all student.cross=paper"]


@pytest.mark.parametrize("overrides", MODELS)
def test_greedy_decoding_is_a_plain_loop_over_each_sentence(overrides):
    lengths = set()
    model = translator(overrides)
    for pull in (-2, -1, -0.5, -0.25, 0, 0.25, 0.5, 1, 2):  # on the end of a sentence
        model.decoder_norm.bias.data = pull * model.target_embedding.data[END]
        for source, found in zip(SOURCE, translate(model, SOURCE, 6), strict=True):
            words = []
            while END not in words:
                best = END + int(next_log_probs(model, source, words)[END:].argmax())
                words.append(best if len(words) < 5 else END)
            assert found == words
            lengths.add(len(words))
    assert len(lengths) > 1


@pytest.mark.parametrize("overrides", MODELS)
def test_a_wide_beam_finds_the_best_of_all_sentences(overrides):
    model = translator(overrides, seed=2)
    everything = [[*w, END] for n in range(3) for w in product(range(END + 1, WORDS), repeat=n)]
    for source, found in zip(SOURCE, translate(model, SOURCE, 3, beam=30), strict=True):
        scores = [
            sum(next_log_probs(model, source, words[:t])[word] for t, word in enumerate(words))
            / len(words)
            for words in everything
        ]
        assert found == everything[torch.stack(scores).argmax()]


@pytest.mark.parametrize("overrides", MODELS[:2])
def test_the_cache_changes_no_state_and_no_beam(overrides):
    model, cache, inputs = translator(overrides), Cache(), sentences(6, 6, 6)
    given = model.encode(SOURCE), SOURCE != PAD
    steps = [model.decode(inputs[:, t : t + 1], *given, cache) for t in range(6)]
    assert_close(torch.cat(steps, dim=1), model.decode(inputs, *given), **EXACT)
    assert translate(model, SOURCE, 6, beam=3) == translate(model, SOURCE, 6, beam=3, cached=False)


def test_the_audit_flags_the_papers_cross_attention_alone():
    for overrides in (*MODELS[:2], "student.sites=all control=mean"):
        assert audit_translator(translator(overrides).float(), 6).outcome == "clean"
    leaky = translator("student.sites=cross student.cross=paper student.layers=1").float()
    verdict = audit_translator(leaky, 6)
    assert verdict.outcome == "leak"
    assert "Layer 1 of the decoder sees the future, in its cross-attention" in verdict.detail
    leaky.target_embedding.data.fill_(torch.nan)
    assert audit_translator(leaky, 6).outcome == "inconclusive"
