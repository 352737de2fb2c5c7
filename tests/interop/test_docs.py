"""What the README and the manual tell users to type."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from harness import PATIENCE, REPOSITORY

README = REPOSITORY / "README.md"
MANUAL = sorted(REPOSITORY.glob("docs/*.md"))
PAGES = [README, REPOSITORY / "CONTRIBUTING.md", *MANUAL]
EXAMPLES = sorted(REPOSITORY.glob("examples/**/*.yaml"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def turnout(*arguments, stdin=None):
    return subprocess.run(
        [os.environ["TURNOUT_BIN"], *arguments], input=stdin, capture_output=True, text=True
    )


def in_two_terminals(first, second, directory, home):
    """Runs `first`, which ends by starting a switch, and then `second`. Returns what they print."""
    (home / "turnout").symlink_to(os.environ["TURNOUT_BIN"])
    ready = "curl -sf --retry 30 --retry-delay 1 --retry-all-errors localhost:8898/readyz"
    script = f"ip link set lo up\n{first.strip()} &\n{ready}\n{second}"
    # Namespaces of its own give it the default ports, and end the switch with the script.
    command = ["unshare", "--net", "--pid", "--fork", "--kill-child", "bash", "-ec", script]
    env = {"PATH": f"{home}:{os.environ['PATH']}", "HOME": str(home)}
    done = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_quick_start_carries_a_message(tmp_path):
    serve, use = (
        re.sub("cargo run --bin turnout --|target/debug/turnout", "turnout", block)
        for block in blocks(README, "sh")[:2]
    )
    printed = in_two_terminals(serve, use, REPOSITORY, tmp_path)
    assert "\nhello\n" in printed and '"body":"hello"' in printed


def test_the_recipes_for_a_key_and_a_certificate_work(tmp_path):
    key, serve, use = blocks(REPOSITORY / "docs/standalone.md", "sh")[:3]
    printed = in_two_terminals(key + serve, use, tmp_path, tmp_path)
    assert printed.endswith("hello\nhello\n")


MANIFESTS = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, block in enumerate(blocks(page, "yaml"))
    if "apiVersion: turnout.dev" in block
] + [
    pytest.param(path.read_text(), id=f"{path.parent.name}-{path.stem}")
    for path in EXAMPLES
    if "apiVersion: turnout.dev" in path.read_text()
]


@pytest.mark.parametrize("manifests", MANIFESTS)
def test_the_manifests_in_the_docs_and_examples_are_valid(manifests):
    done = turnout("check", "-f", "-", stdin=manifests)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_commands_in_the_docs_and_examples_have_only_real_options():
    texts = [block for page in PAGES for block in blocks(page, "(?:sh|console)")]
    texts += [re.sub("^#", "", path.read_text(), flags=re.MULTILINE) for path in EXAMPLES]
    lines = re.findall(
        r"(?:^[ $]*|-- )turnout ([^#&<>|\n]+)", "".join(texts).replace("\\\n", ""), re.MULTILINE
    )
    assert len(lines) > len(PAGES)
    # Arguments are read from the left, so a mistake is found before --help is.
    asked = (turnout(*shlex.split(line.split(" -- ")[0]), "--help") for line in lines)
    assert [done.stderr for done in asked if done.returncode != 0] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def links(page):
    return re.findall(r"\]\((?!https?://)([^)]+)", page.read_text())


def test_links_between_pages_lead_somewhere():
    found = [(page, link) for page in PAGES for link in links(page)]
    assert len(found) > len(PAGES)
    assert [(page.name, link) for page, link in found if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    assert {page.name for page in MANUAL} - {Path(link).name for link in links(README)} == set()
