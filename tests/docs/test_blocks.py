"""The examples, and each code block that no other test claims. A new block runs here by itself."""

import json
import re
from importlib import import_module
from pathlib import Path

import pytest

from ascend_kv import cli
from ascend_kv.transports.datadist import profiles

from . import pages
from .pages import BLOCKS, PAGES, ROOT, claim

for module in ("docs.test_benchmarks", "docs.test_engines", "install.test_installs"):
    import_module(f"tests.{module}")

PROFILE = claim("ascend", '"segment_bytes"')
OTHER_CONNECTORS = claim("deployment", "other_connectors:")
PROXIES, PODS = claim("deployment", "replicas:"), claim("kubernetes", "secret_env:")
# These need CANN or its image, an index that the tests do not use, or no interpreter.
claim("benchmarks", "set_env.sh")
claim("deployment", "docker build")
claim("install", "--index-url")
claim("architecture", "sequenceDiagram")

EXAMPLES = sorted(ROOT.glob("examples/*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs(host, example):
    printed = host.run(f"python {example}")
    assert printed.strip()
    assert "Traceback" not in printed
    assert f"(examples/{example.name})" in PAGES[0].read_text()


@pytest.mark.parametrize("block", [block for block in BLOCKS if block not in pages.CLAIMED], ids=str)
def test_a_block_runs_by_itself(host, block):
    assert "Traceback" not in {"python": host.python, "sh": host.run}[block.language](block.text)


def test_the_link_profile_loads(tmp_path):
    (tmp_path / "link.json").write_text(PROFILE)
    assert list(profiles.load(str(tmp_path / "link.json")).gb_per_s) == json.loads(PROFILE)["gb_per_s"]


def test_the_other_connectors_deploy(tmp_path):
    rest = "version: 1\nmodel: m\nhardware: a2\nvllm_ascend: 0.35.0rc1\nhosts: [127.0.0.1]\n"
    (tmp_path / "fleet.yaml").write_text(rest + OTHER_CONNECTORS)
    cli.main(["deploy", str(tmp_path / "fleet.yaml")])
    scripts = [(tmp_path / "fleet" / f"{side}-0.sh").read_text() for side in ("prefill", "decode")]
    assert ["AscendStoreConnector" in script for script in scripts] == [True, False]


def test_the_proxies_and_the_pods_settings_deploy(tmp_path):
    (tmp_path / "fleet.yaml").write_text(claim("deployment", "version: 1") + PROXIES + PODS)
    cli.main(["deploy", str(tmp_path / "fleet.yaml")])
    assert "--host 192.0.2.2 --port 8000" in (tmp_path / "fleet/proxy-1.sh").read_text()
    assert "secretKeyRef" in (tmp_path / "fleet/kubernetes.yaml").read_text()


def _prose(page):
    return pages.FENCE.sub("", page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_commands_in_the_prose_exist(page, capsys):
    for command in re.findall(r"`([^`]+)`", _prose(page)):
        match command.split():
            case ["ascend-kv", name, *rest]:
                with pytest.raises(SystemExit, match="0"):
                    cli.main([name, *(["push"] if name == "weights" else []), "--help"])
                usage = capsys.readouterr().out
                assert [word for word in rest if word.startswith("--") and word not in usage] == []
            case ["make", target]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case ["python", "-m", module, *_] if "NAME" not in module:
                path = ROOT / module.replace(".", "/")
                assert path.is_dir() or path.with_suffix(".py").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _prose(page)):
        target = page.parent / name if name else Path(page)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", _prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings]
