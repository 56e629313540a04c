import gzip
import json
import pickle
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from satlab.data import token_job
from satlab.data.batches import TrainingBatches
from satlab.data.shards import Split, TokenStream
from satlab.data.sources.token_files import describe_shard
from satlab.errors import SatlabError
from satlab.spec.config import Source
from tests.data.helpers import folders_in_cache, ids_of, prepared, prose, texts_of
from tests.interop.helpers import save_checkpoint

TEXTS = prose(200)


def ids_for(texts):
    return np.array([n for text in texts for n in (*text.encode(), 256)])


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(ids)
    return header.tobytes() + ids.astype(dtype).tobytes()


def megatron(name, ids, dtype="<i4", code=4):
    lengths = np.diff(np.flatnonzero(ids == 256), prepend=-1).astype("<i4")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    Path(f"{name}.idx").write_bytes(header + lengths.tobytes() + bytes(16 * len(lengths) + 8))
    ids.astype(dtype).tofile(f"{name}.bin")


def packed(name, ids, padding=0):
    ids = np.append(ids, [256] * padding).astype("<u2")
    Path(f"{name}.bin").write_bytes(
        b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(ids)) + ids.tobytes()
    )


def litdata(name, ids, kind="no_header_tensor:16"):
    path, ends = Path(f"{name}.bin"), np.flatnonzero(ids == 256) + 1
    offsets = 4 * (len(ends) + 2 + np.append(0, ends))
    np.concatenate([[len(ends)], offsets, ids]).astype("<i4").tofile(path)
    index = path.with_name("index.json")
    chunks = json.loads(index.read_text())["chunks"] if index.exists() else []
    chunks.append({"filename": path.name, "chunk_size": len(ends), "dim": len(ids)})
    index.write_text(json.dumps({"chunks": chunks, "config": {"data_format": [kind]}}))


def after_header(header):
    Path("data/a.bin").write_bytes(header + ids_for(TEXTS).astype("<u2").tobytes())


WRITERS = {
    "lit-llama": packed,
    "lit-llama, filled up": lambda name, ids: packed(name, ids, padding=5000),
    "litdata": litdata,
    "megatron": megatron,
    "megatron, 16 bits": lambda name, ids: megatron(name, ids, "<u2", 8),
    "dolma": lambda name, ids: ids.astype("<u2").tofile(f"{name}.npy"),
    "nanogpt": lambda name, ids: ids.astype("<u2").tofile(f"{name}.bin"),
    "llm.c": lambda name, ids: Path(f"{name}.bin").write_bytes(llm_c(ids)),
    "llm.c, 32 bits": lambda name, ids: Path(f"{name}.bin").write_bytes(
        llm_c(ids, 20240801, 7, "<u4")
    ),
    "npy": lambda name, ids: np.save(name, ids.astype("<u2")),
    "npy, 64 bits": lambda name, ids: np.save(name, ids.astype(">i8")),
}
write = WRITERS["nanogpt"]


@pytest.fixture
def prepare_tokens(prepare, monkeypatch):
    monkeypatch.setattr(token_job, "BLOCK_TOKENS", 1000)
    Path("data").mkdir()
    return lambda *overrides: prepare(
        "data=tokens", "data.path=data", "tokenizer=bytes", *overrides
    )


@pytest.mark.parametrize("layout", WRITERS)
def test_each_layout_is_read_where_it_lies(prepare_tokens, layout):
    parts = {"web_val_000": TEXTS[:20], "web_train_001": TEXTS[20:90], "web_train_002": TEXTS[90:]}
    for name, texts in parts.items():
        WRITERS[layout](f"data/{name}", ids_for(texts))
    corpus = prepare_tokens()
    assert ids_of(corpus, "val").tolist() == ids_for(TEXTS[:20]).tolist()
    assert ids_of(corpus, "train").tolist() == ids_for(TEXTS[20:]).tolist()
    assert prepared(corpus).train_tally.documents == 180
    assert {path.name for path in corpus.folder.iterdir()} == {"manifest.json", "tokenizer.json"}


def test_without_a_validation_file_the_last_documents_are_held_out(prepare_tokens):
    write("data/all", ids_for(TEXTS))
    whole, limited = prepare_tokens(), prepare_tokens("data.max_tokens=3000")
    assert texts_of(whole, "train") + texts_of(whole, "val") == TEXTS
    assert 4 <= len(texts_of(whole, "val")) <= 7
    assert (limited.val_fingerprint, len(limited.sources[0].train)) == (whole.val_fingerprint, 3000)


def test_copies_of_validation_documents_are_passed_over(prepare_tokens):
    val = [*TEXTS[::3], TEXTS[1], TEXTS[-1]]
    write("data/train", ids_for(TEXTS)[:-1])
    write("data/val", ids_for(val))
    corpus = prepare_tokens()
    assert ids_of(corpus, "train").tolist() == ids_for(t for t in TEXTS if t not in val).tolist()
    assert prepared(corpus).train_tally.skipped == {"copy of a validation document": len(val)}


def test_the_width_of_bare_ids_is_asked_for(prepare_tokens):
    ids_for(TEXTS).astype("<u4").tofile("data/all.bin")
    with pytest.raises(SatlabError, match=r"Set data\.dtype=uint32"):
        prepare_tokens()
    assert texts_of(prepare_tokens("data.dtype=uint32"), "train")[:9] == TEXTS[:9]


def read_ids(path, vocab_size, dtype=None):
    shard = describe_shard(path, Source(name="tokens", dtype=dtype), vocab_size)
    stream = TokenStream(Path(), Split(shards=[shard], sha256=""), vocab_size)
    return stream.read(0, len(stream))


@settings(max_examples=60)
@given(
    st.sampled_from([257, 2048, 50_257, 128_256]),
    st.sampled_from(["<u2", "<u4", "<i4", "<i8"]),
    st.sampled_from([None, "uint16", "uint32", "int64"]),
    st.integers(0, 2**32),
)
def test_bare_ids_are_read_rightly_or_not_at_all(tmp_path_factory, vocab, stored, said, seed):
    """Also after following the advice."""
    path, draws = tmp_path_factory.mktemp("ids") / "a.bin", np.random.default_rng(seed)
    ids = draws.integers(min(vocab, np.iinfo(stored).max), size=draws.integers(200, 999))
    ids.astype(stored).tofile(path)
    try:
        found = read_ids(path, vocab, said)
    except SatlabError as error:
        if not (advice := re.search(r"Set data\.dtype=(\w+)", str(error))):
            assert np.dtype(said or "<u4").itemsize > np.dtype(stored).itemsize
            return
        found = read_ids(path, vocab, advice[1])
    assert found.tolist() == ids.tolist()


@settings(max_examples=150)
@given(st.sampled_from(list(WRITERS)), st.integers(0, 140), st.binary(max_size=4), st.booleans())
def test_a_damaged_start_gives_ids_or_a_message(tmp_path_factory, layout, at, junk, is_cut):
    folder = tmp_path_factory.mktemp("ids")
    WRITERS[layout](str(folder / "a"), ids_for(TEXTS[:3]))
    *_, damaged = paths = sorted(folder.glob("a.*"))
    content = damaged.read_bytes()
    damaged.write_bytes(content[:at] + junk + (b"" if is_cut else content[at + len(junk) :]))
    try:
        assert read_ids(paths[0], 257).max() <= 256
    except SatlabError as error:
        assert str(folder) in str(error)


def test_megatrons_prefix_names_the_pair(prepare_tokens):
    megatron("data/web_text_document", ids_for(TEXTS))
    paths = ("data", "data/web_text_document", "data/web_text_document.*")
    assert len({prepare_tokens(f"data.path={path}").fingerprint for path in paths}) == 1


def test_a_separator_that_never_occurs_is_named(prepare_tokens, satlab):
    save_checkpoint("model", starts_with_bos=True)
    write("data/all", np.where(ids_for(TEXTS) == 256, 1, ids_for(TEXTS)))
    keys = ["tokenizer=hf", "tokenizer.path=model"]
    with pytest.raises(SatlabError, match=r"set 'tokenizer\.separator=<s>'"):
        prepare_tokens(*keys)
    assert prepared(prepare_tokens(*keys, "tokenizer.separator=<s>")).train_tally.documents > 190
    assert "does not occur" in " ".join(prepared(prepare_tokens()).notes)
    masked = ["data=tokens", "data.path=data", "tokenizer=bytes", "mask_documents=true"]
    assert "mask_documents=true would do nothing" in satlab("prepare", *masked).err


def test_a_changed_file_gives_a_new_fingerprint(prepare_tokens):
    write("data/all", ids_for(TEXTS))
    before = prepare_tokens()
    write("data/all", ids_for([TEXTS[0].upper(), *TEXTS[1:]]))
    assert prepare_tokens().fingerprint != before.fingerprint


IDS = ids_for(TEXTS)
BAD_FILES = {
    "id 257 in .* beyond the vocabulary of 257": lambda: write(
        "data/a", np.insert(IDS, 30_000, 257)
    ),
    "id -1 in": lambda: np.save("data/a", np.insert(IDS, 30_000, -1)),
    "its header counts": lambda: Path("data/a.bin").write_bytes(llm_c(IDS)[:-2]),
    "a.bin is cut short": lambda: Path("data/a.bin").write_bytes(bytes(1001)),
    "a.npy is cut short": lambda: (
        np.save("whole", IDS) or Path("data/a.npy").write_bytes(Path("whole.npy").read_bytes()[:-8])
    ),
    "a.bin holds text": lambda: Path("data/a.bin").write_text(" ".join(TEXTS)),
    "is a zip archive": lambda: torch.save(torch.tensor(IDS), "data/a.bin"),
    "is a compressed file": lambda: Path("data/a.bin").write_bytes(gzip.compress(IDS.tobytes())),
    "Unpack them first": lambda: Path("data/a.bin.gz").write_bytes(gzip.compress(IDS.tobytes())),
    "its index counts": lambda: megatron("data/a", IDS) or write("data/a", IDS),
    "is a litdata chunk": lambda: litdata("data/a", IDS, kind="tensor"),
    "LITPKDS header that satlab cannot read": lambda: after_header(b"LITPKDS" + bytes(17)),
    "does not know .*TOKS": lambda: after_header(b"TOKS\1\0\0\0"),
    "does not know .*tokens": lambda: after_header(b"tokens\1\0"),
    "does not know .*Data": lambda: after_header(b"Data\2\0\0\0"),
    "does not know .*xd9": lambda: after_header(struct.pack("<256i", 20240601, *[0] * 255)),
    "begins with a header": lambda: after_header(struct.pack("<2Q", 1, len(IDS))),
    "fairseq's old format": lambda: write("data/a", IDS) or Path("data/a.idx").write_text("TNTIDX"),
    "a.npy is cut short or damaged: its header": lambda: (
        np.save("one", IDS) or Path("data/a.npy").write_bytes(2 * Path("one.npy").read_bytes())
    ),
    "vocabulary of nanoGPT's own": lambda: (
        write("data/a", IDS) or Path("data/meta.pkl").write_bytes(pickle.dumps({"itos": {0: "a"}}))
    ),
    "holds float64": lambda: np.save("data/a", IDS / 2),
    "For text, use data=files": lambda: Path("data/a.txt").write_text("text"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_and_leaves_nothing(prepare_tokens, message):
    BAD_FILES[message]()
    with pytest.raises(SatlabError, match=message):
        prepare_tokens()
    assert not folders_in_cache()


def test_positions_beyond_32_bits(prepare_tokens, monkeypatch):
    monkeypatch.setattr(token_job, "BLOCK_TOKENS", 2**22)
    write("data/val", ids_for(TEXTS[:5]))
    with Path("data/train.bin").open("wb") as file:
        file.seek(2 * 5 * 10**9)
        file.write(ids_for(TEXTS[5:]).astype("<u2").tobytes())
    corpus = prepare_tokens()
    assert corpus.sources[0].train.read(5 * 10**9, 10**10).tolist() == ids_for(TEXTS[5:]).tolist()
    assert TrainingBatches(corpus.sources, 1, 8, 0, None).at(10**9).inputs.shape == (8, 1)
    assert any("stretches of zeros" in note for note in prepared(corpus).notes)


def test_folders_name_the_splits_too(prepare_tokens):
    for name, texts in {"train": TEXTS[:100], "dev": TEXTS[100:150], "test": TEXTS[150:]}.items():
        Path("data", name).mkdir()
        write(f"data/{name}/shard_0", ids_for(texts))
    corpus = prepare_tokens()
    assert (texts_of(corpus, "train"), texts_of(corpus, "val")) == (TEXTS[:100], TEXTS[100:150])
    assert "Not read: test/shard_0.bin." in prepared(corpus).notes
