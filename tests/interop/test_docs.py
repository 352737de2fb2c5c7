"""What the README and the manual tell users to type."""

import os
import re
import subprocess

import pytest
from harness import PATIENCE, REPOSITORY

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_quick_start_carries_a_message(tmp_path):
    serve, use = (
        re.sub("cargo run --bin turnout --|target/debug/turnout", os.environ["TURNOUT_BIN"], block)
        for block in blocks(PAGES[0], "sh")[:2]
    )
    ready = "curl -sf --retry 30 --retry-delay 1 --retry-all-errors localhost:8898/readyz"
    script = f"ip link set lo up\n{serve.strip()} &\n{ready}\n{use}"
    # Namespaces of its own give it the default ports, and end the switch with the script.
    command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "bash", "-ec", script]
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    done = subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert "\nhello\n" in done.stdout and '"body":"hello"' in done.stdout


MANIFESTS = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, block in enumerate(blocks(page, "yaml"))
    if "apiVersion: turnout.dev" in block
]


@pytest.mark.parametrize("manifests", MANIFESTS)
def test_the_manifests_in_the_docs_are_valid(manifests):
    command = [os.environ["TURNOUT_BIN"], "check", "-f", "-"]
    done = subprocess.run(command, input=manifests, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_links_between_pages_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert len(links) > len(PAGES)
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
