"""The docs: the generated API reference, every link, and the examples that no other test runs."""

import re
import runpy
import shlex

import kubernetes_validate
import pytest
import yaml

import tasks
import trainer
from docs import make_api_reference
from tasks.protocols import PROTOCOLS
from tests import samples
from tests.samples import ROOT
from trainer.cluster import roles

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def code_blocks(page, language):
    blocks = CODE_BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))
    return [code for block_language, code in blocks if block_language == language]


def leads_somewhere(page, anchor):
    if not page.exists():
        return False
    if not anchor:
        return True
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_api_reference_is_up_to_date():
    is_current = make_api_reference.PAGE.read_text("utf-8") == make_api_reference.render_page()
    assert is_current, "Run: python docs/make_api_reference.py"


def test_the_api_reference_covers_every_exported_name():
    names = [f"trainer.{name}" for name in trainer.__all__]
    names += [f"tasks.{name}" for name in tasks.__all__]
    names += [f"tasks.protocols.{protocol.__name__}" for protocol in PROTOCOLS]
    reference = make_api_reference.render_page()
    assert [name for name in names if f"### `{name}`" not in reference] == []


def test_every_relative_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            if not leads_somewhere(page.parent / path if path else page, anchor):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_every_page_that_the_source_cites_exists():
    broken = []
    for folder in ("benchmarks", "data_io", "gin", "tasks", "trainer"):
        for source in [*(ROOT / folder).rglob("*.py"), *(ROOT / folder).rglob("*.gin")]:
            text = source.read_text(encoding="utf-8")
            for path, anchor in re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", text):
                if not leads_somewhere(ROOT / path, anchor):
                    broken.append(f"{source.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []


@pytest.mark.long
def test_the_readmes_task_trains(shapes, tmp_path, lockstep):
    task = samples.write(tmp_path / "readme_task.py", code_blocks("README.md", "python")[0])
    run = tmp_path / "run"
    lockstep("train", task=task, data=shapes, model_dir=run, bindings={"TRAIN_STEPS": 2})
    assert "accuracy" in samples.logged(run, "validation")[-1]


@pytest.mark.long
def test_the_documented_input_fn_learns_its_sums(tmp_path, monkeypatch, lockstep):
    task, record_writer = code_blocks("docs/custom-input.md", "python")[:2]
    monkeypatch.chdir(tmp_path)
    samples.write(tmp_path / "sums.py", task)
    runpy.run_path(samples.write(tmp_path / "write_records.py", record_writer))
    for command in code_blocks("docs/custom-input.md", "sh")[0].splitlines():
        lockstep(*shlex.split(command)[1:])
    assert samples.logged(tmp_path / "sums_run", "validation")[-1]["loss"] < 1e-6


def test_the_kubernetes_manifest_follows_its_schema_and_each_pod_knows_its_role(monkeypatch):
    (manifest,) = code_blocks("docs/kubernetes.md", "yaml")
    found_roles = []
    for resource in yaml.safe_load_all(manifest):
        kubernetes_validate.validate(resource, "1.33", strict=True)
        if resource["kind"] == "Job":
            (container,) = resource["spec"]["template"]["spec"]["containers"]
            assert container["args"][0] == "train"
            for index in range(resource["spec"].get("completions", 1)):
                config = container["env"][-1]["value"].replace("$(INDEX)", str(index))
                monkeypatch.setenv("TF_CONFIG", config)
                workers = roles.workers_from_tf_config()
                found_roles.append("evaluator" if roles.is_evaluator() else workers.role)
    assert found_roles == ["worker 0", "worker 1", "evaluator"]


def test_the_glossary_is_short():
    table = prose(ROOT / "WORKSPACE.md").partition("## Words")[2].partition("## ")[0]
    assert len(re.findall(r"^\| ", table, re.MULTILINE)) - 1 <= 12
