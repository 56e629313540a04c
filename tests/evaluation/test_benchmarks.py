import json
import os
from itertools import permutations
from pathlib import Path

import datasets
import lm_eval
import numpy as np
import pytest
import torch
import transformers
import yaml
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from satlab.errors import SatlabError
from satlab.evaluation.benchmarks import catalogue
from satlab.evaluation.benchmarks.adapter import Adapter
from satlab.evaluation.benchmarks.catalogue import SUITES, Catalogue
from satlab.evaluation.benchmarks.scores import measure_task
from satlab.evaluation.benchmarks.tasks import functions
from tests.data.helpers import prose
from tests.evaluation.helpers import loaded_model_of, saved
from tests.helpers import slow_but
from tests.interop.helpers import SMOL, imported, save_checkpoint

CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
TASKS = {
    "choice": CHOICE | {"doc_to_text": "{{text}}"},
    "no_context": CHOICE | {"doc_to_text": ""},
    "last_word": {
        "output_type": "loglikelihood",
        "doc_to_text": "text",
        "doc_to_target": " {{choices[0]}}",
    },
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "free": {
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 9, "do_sample": False},
    },
}
ITEMS = [
    {
        "text": " ".join(text.split()[: 2 + 7 * n]),
        "choices": text.split()[-2 - n % 2 * 2 :],
        "label": n % 2,
    }
    for n, text in enumerate(prose(12, words=90))
]


@pytest.fixture(autouse=True)
def private_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture
def few_tasks(monkeypatch):
    """Of the harness's own tasks only PIQA, since reading them all takes seconds."""
    piqa = Path(lm_eval.__file__).parent / "tasks/piqa"

    def manager(include_path, include_defaults=True):
        return TaskManager(None, [*include_path, *[piqa] * include_defaults], False)

    monkeypatch.setattr(catalogue, "TaskManager", manager)


def write_tasks(folder):
    folder.mkdir()
    (folder / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in ITEMS))
    files = {"data_files": {"test": str(folder.resolve() / "items.jsonl")}}
    data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.dump({"task": name, **data, **task}))
    group = {
        "group": "both",
        "task": ["choice", "no_context"],
        "aggregate_metric_list": [{"metric": "acc"}],
    }
    (folder / "both.yaml").write_text(yaml.dump(group))
    return str(folder)


def serve(monkeypatch, rows_by_name):
    """In place of the Hub."""

    def load(path, **_):
        if path not in rows_by_name:
            raise ConnectionError(f"Couldn't reach '{path}' on the Hub")
        rows = datasets.Dataset.from_list(rows_by_name[path])
        return datasets.DatasetDict(train=rows, validation=rows, test=rows)

    monkeypatch.setattr(datasets, "load_dataset", load)


def assert_as_the_harness(loaded, source, tasks, name, limit=None, tolerance=1e-4):
    """Every response and every score. Returns the largest difference of a log-likelihood."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    their_model = HFLM(model, tokenizer=tokenizer, max_length=loaded.seq_len, batch_size=4)
    responses = {}
    found = measure_task(loaded, tasks, name, limit, None).details["scores"]
    for side in ("ours", "theirs"):
        if side == "theirs":
            results = lm_eval.evaluate(
                their_model, tasks.load(name), limit=limit, bootstrap_iters=1000
            )
        responses[side] = [
            request.resps[0] for request in tasks.load(name)["tasks"][name].instances
        ]
    for row in found:
        expected = results["results"][name]
        assert row["score"] == pytest.approx(expected[f"{row['metric']},none"], rel=1e-4)
        if row["metric"].startswith("acc"):
            assert row["stderr"] == pytest.approx(expected[f"{row['metric']}_stderr,none"])
    if isinstance(responses["ours"][0], str):
        assert responses["ours"] == responses["theirs"]
        assert any(responses["ours"])
        return None
    ours, theirs = np.array(list(responses.values()), float)
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=tolerance)
    return np.abs(ours - theirs).max()


@pytest.mark.parametrize("starts_with_bos", [False, True])
def test_the_adapter_answers_as_the_harnesss_own_back_end(tmp_path, monkeypatch, starts_with_bos):
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    save_checkpoint(tmp_path, starts_with_bos=starts_with_bos)
    loaded, tasks = imported(tmp_path), Catalogue(list(TASKS), write_tasks(tmp_path / "tasks"))
    assert len(loaded.encode(ITEMS[0]["text"])) < 32 < 64 < len(loaded.encode(ITEMS[-1]["text"]))
    for name in TASKS:
        assert_as_the_harness(loaded, tmp_path, tasks, name)


ARRANGEMENTS = {
    "a start that is not added": ({"bos_token": "<s>"}, None),
    "one token for both": ({"bos_token": "</s>"}, None),
    "an end that the tokenizer does not know": ({}, lambda written: written[2]),
    "several ends": ({"bos_token": "<s>"}, lambda written: [0, written[3], written[-1]]),
}


@pytest.mark.parametrize("adds_start", slow_but([False], [False, True]))
@pytest.mark.parametrize("name", slow_but(["several ends"], ARRANGEMENTS))
def test_special_tokens_count_as_in_the_harness(tmp_path, name, adds_start):
    names, ends = ARRANGEMENTS[name]
    model = save_checkpoint(tmp_path, starts_with_bos=adds_start)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, **names)
    tokenizer.save_pretrained(tmp_path)
    prompt = tokenizer("the ship", return_tensors="pt").input_ids
    written = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, prompt.shape[1] :]
    if ends:
        model.generation_config.eos_token_id = ends(written.tolist())
        model.save_pretrained(tmp_path)
    ours, theirs = Adapter(imported(tmp_path)), HFLM(model, tokenizer=tokenizer, max_length=64)
    stops = {"until": ["</s>", "<s>"], "max_gen_toks": 8}
    asked = {
        "generate_until": [("the ship", stops), ("at dawn", stops)],
        "loglikelihood": [("", "the ship"), ("the ship ", "sailed")],
        "loglikelihood_rolling": [("the ship sailed",)],
    }
    for kind, arguments in asked.items():
        requests = [Instance(kind, {}, given, 0, ("own", 0, 1)) for given in arguments]
        found, expected = getattr(ours, kind)(requests), getattr(theirs, kind)(requests)
        if kind == "generate_until":
            assert found == expected
            assert not ends or found[0] != tokenizer.decode(written, skip_special_tokens=True)
        else:
            np.testing.assert_allclose(np.array(found, float), np.array(expected, float), atol=1e-4)


def test_a_choice_that_merges_into_the_context_is_encoded_by_itself(tmp_path):
    save_checkpoint(tmp_path)
    loaded = imported(tmp_path)
    assert len(loaded.encode("the shi")) >= len(loaded.encode("the ship"))
    assert Adapter(loaded).pair("the shi", "p") == (loaded.encode("the shi"), loaded.encode("p"))


def test_chance_levels_and_cut_prompts(tmp_path, few_tasks):
    loaded = loaded_model_of("seq_len=64", "batch.tokens=64")
    loaded.model.norm.weight.data[:] = 0  # which makes every token as likely
    tasks = Catalogue(["both", *TASKS], write_tasks(tmp_path / "tasks"))
    rows = {
        (row["task"], row["metric"]): row
        for name in ("both", "last_word", "rolling", "free")
        for row in measure_task(loaded, tasks, name, None, None).details["scores"]
    }
    assert rows["choice", "acc_norm"]["chance"] == rows["both", "acc"]["chance"] == 3 / 8
    for key in (("last_word", "perplexity"), ("rolling", "bits_per_byte"), ("free", "exact_match")):
        assert rows[key]["chance"] == pytest.approx(rows[key]["score"])
    assert rows["rolling", "bits_per_byte"]["chance"] == pytest.approx(np.log2(300))
    assert rows["rolling", "word_perplexity"]["stderr"] > 0
    cut = sum(
        len(f"{item['text']} {max(item['choices'], key=len)}".encode()) > 65 for item in ITEMS
    )
    assert 0 < cut == rows["choice", "acc"]["cut"] == rows["both", "acc"]["cut"] < 12
    assert rows["free", "exact_match"]["cut"] == sum(
        len(item["text"].encode()) > 55 for item in ITEMS
    )
    assert rows["both", "acc"]["items"] == 24


def test_odd_tasks_keep_their_scores_and_get_true_yardsticks(tmp_path, few_tasks):
    folder, loaded = Path(write_tasks(tmp_path / "tasks")), loaded_model_of("seq_len=64")
    loaded.model.norm.weight.data[:] = 0
    (folder / "own.py").write_text("def judge(doc, said):\n    return {'first': ord(said[0][0])}\n")
    free, choice = (yaml.safe_load((folder / f"{n}.yaml").read_text()) for n in ("free", "choice"))
    free |= {"generation_kwargs": {"until": ["e"]}, "doc_to_text": "a"}
    free |= {"metric_list": [{"metric": "first", "aggregation": "mean", "higher_is_better": True}]}
    (folder / "free.yaml").write_text(yaml.dump(free) + "process_results: !function own.judge\n")
    choice |= {"metric_list": [{"metric": "brier_score"}], "doc_to_choice": list("abcd")}
    (folder / "choice.yaml").write_text(yaml.dump(choice))
    tasks = Catalogue([str(folder / "free.yaml"), "choice"], str(folder))
    picky, brier = (measure_task(loaded, tasks, name, 2, None).details for name in tasks.names)
    assert (picky["scores"][0]["cut"], picky["shortened_answers"]) == (0, 2)
    assert np.isnan(picky["scores"][0]["chance"])
    assert brier["scores"][0]["chance"] == pytest.approx(0.75)
    with pytest.raises(SatlabError, match="2 tasks are called choice"):
        Catalogue([str(folder / "choice.yaml"), "choice"], str(folder))
    assert "both" in Catalogue([path := str(folder / "both.yaml")], None).load(path)["groups"]


def test_choices_share_one_pass_over_their_context():
    loaded, fed = loaded_model_of("seq_len=64", "batch.tokens=64"), []
    loaded.model.blocks[0].register_forward_pre_hook(
        lambda _, given: fed.append(given[0].shape[:2])
    )
    adapter = Adapter(loaded)
    adapter._loglikelihood_tokens([adapter.pair(c * 30, f" {n}") for c in "ab" for n in range(4)])
    assert fed == [(2, 29), (8, 2)]


def test_a_task_that_cannot_download_loses_no_other(satlab, train, few_tasks, monkeypatch):
    folder = train()
    write_tasks(Path("my, tasks"))
    assert satlab("eval", f"run={folder}", "tasks=my, tasks/free.yaml", "limit=3").code == 0
    serve(monkeypatch, {"json": ITEMS})
    result = satlab("eval", f"run={folder}", "tasks=[piqa,choice]", "task_dir=my, tasks", "shots=1")
    assert result.code == 1
    assert "piqa could not be loaded (ConnectionError" in result.err
    assert f"{saved(folder, 'task-choice-1shot')['metrics']['choice-1shot/acc']:.4f}" in result.out
    assert saved(folder, "task-choice-1shot")["shots"] == {"choice": 1}
    assert saved(folder, "task-free-first3")["scores"][0]["items"] == 3


def test_an_unknown_task_suggests_near_names_and_a_broken_file_is_named(tmp_path, few_tasks):
    with pytest.raises(SatlabError, match=r"(?s)Did you mean piqa\?.*Did you mean zero_shot\?"):
        Catalogue(["piqua", "zeroshot"], None)
    (tmp_path / "own.yaml").write_text("task: [own")
    with pytest.raises(SatlabError, match=r"own\.yaml cannot be read"):
        Catalogue(["own"], str(tmp_path))


def test_the_retrieval_tasks_put_the_passage_in_the_prompt(monkeypatch):
    cloze = {
        "context": "[DOC] Oslo lies north. the city is",
        "question": "The city is ",
        "answers": ["x", "Oslo"],
    }
    passages = {"passage_text": ["a b", "c d", "e f"], "is_selected": [0, 1, 0]}
    queries = [
        {"query": "what", "passages": passages | own} for own in ({}, {"is_selected": [0] * 3})
    ]
    sets = {f"hazyresearch/based_{name}": [cloze] for name in ("triviaqa", "nq_2048", "drop")}
    serve(monkeypatch, sets | {"microsoft/ms_marco": queries})
    loaded, names = loaded_model_of("seq_len=128", "batch.tokens=128"), SUITES["retrieval"][3:]
    tasks = Catalogue(names, None)
    found = {
        name: measure_task(loaded, tasks, name, None, None).details["scores"] for name in names
    }
    *clozes, ranking = (
        [request.args for request in tasks.load(n)["tasks"][n].instances] for n in names
    )
    assert [requests[0][0] for requests in clozes] == ["Oslo lies north. The city is"] * 3
    assert ranking == [
        (f"Passage: {text}\nQuestion:", " what") for text in passages["passage_text"]
    ]
    assert [(row["metric"], row["chance"], row["items"]) for row in found["msmarco_ranking"]] == [
        ("mrr", pytest.approx(11 / 18), 1),
        ("acc", pytest.approx(1 / 3), 1),
    ]
    scores = [
        functions.contains_an_answer(cloze, [text])["contains"] for text in (" OSLO.", " Bern")
    ]
    assert scores == [1, 0]


def test_the_chance_of_a_ranking_is_its_mean_over_all_orders():
    item = {"passages": {"is_selected": [0, 1, 0, 1, 0]}}
    found = [
        functions.reciprocal_rank(item, [(n, False) for n in order])
        for order in permutations(range(5))
    ]
    assert found[0]["mrr"] == 1 / 2
    assert found[0]["mrr_chance"] == pytest.approx(np.mean([scores["mrr"] for scores in found]))


@pytest.mark.slow
def test_every_task_of_the_suites_exists():
    assert len(Catalogue(list(SUITES), None).names) == 16


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lambada_openai", "piqa", "sciq"])
def test_smollm2_scores_as_in_the_harnesss_own_back_end(monkeypatch, name):
    if not (root := os.environ.get("SATLAB_DATA")):
        pytest.skip("SATLAB_DATA names no folder of real data")

    def lines(path):
        return [json.loads(line) for line in Path(root, path).read_bytes().splitlines()]

    labelled = zip(lines("piqa/valid.jsonl"), lines("piqa/valid-labels.lst"), strict=True)
    sets = {
        "EleutherAI/lambada_openai": lines("lambada_openai/lambada_test.jsonl"),
        "baber/piqa": [item | {"label": label} for item, label in labelled],
        "allenai/sciq": lines("sciq/validation.jsonl"),
    }
    serve(monkeypatch, sets)
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")
    # Every response is compared, so a few batches are enough. An item of SciQ takes seconds.
    items = int(os.environ.get("SATLAB_BENCHMARK_ITEMS", 12))
    tasks = Catalogue([name], None)
    largest = assert_as_the_harness(imported(SMOL), SMOL, tasks, name, items, 1e-3)
    print(f"{name}: log-likelihoods differ by at most {largest:.1e}")
