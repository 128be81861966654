"""The README and docs/ stay true: their links lead somewhere, and their examples run."""

import io
import re
import shlex
import textwrap
from pathlib import Path

import pytest
from iree.compiler import ir

from kvpass.cli import opt
from kvpass.cli.main import COMMANDS, make_parser
from kvpass.ir.pass_manager import mlir_context, run_passes
from support.commands import run_kvpass

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def python_examples(page):
    return re.findall(r"(?s)```python\n(.*?)```", text_of(page))


def commands_in(page, program="kvpass|python -m kvpass|tools/run"):
    """Without their program. A synopsis, which has brackets or choices, is no command."""
    lines = re.findall(rf"(?m)^    (?:{program}) (.*)", text_of(page).replace("\\\n", " "))
    return [
        shlex.split(line.partition(" > ")[0], comments=True)
        for line in lines
        if not re.search(r"[\[|]", line)
    ]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = PAGES[page].parent / name if name else PAGES[page]
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
        ]


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page}.md)" in text_of("README") for page in PAGES if page != "README")


def test_every_command_is_shown_and_parses():
    shown = [words for page in PAGES for words in commands_in(page)]
    assert {words[0] for words in shown} == set(COMMANDS)
    for words in shown:
        assert make_parser().parse_args(words).run


def test_the_first_plan_is_as_shown(capsys):
    shown = re.search(r"(?s)will hold:\n\n(.*?)\n\n", text_of("first-steps"))[1]
    assert textwrap.dedent(shown) in run_kvpass(capsys, *commands_in("first-steps")[0])[1]


def test_the_example_of_a_pass():
    exec(python_examples("contributing")[0], names := {"__name__": __name__})
    text = """!t = !torch.vtensor<[2],f32>
    func.func @f(%x: !t) -> !t {
      %0 = torch.aten.neg %x : !t -> !t
      %1 = torch.aten.neg %0 : !t -> !t
      return %1 : !t
    }"""
    with mlir_context():
        module = ir.Module.parse(text)
        run_passes(module.operation, [names["CancelNegations"]()])
        assert "neg" not in str(module) and "return %arg0" in str(module)


@pytest.mark.full
@pytest.mark.parametrize("page", ["README", "first-steps"])
def test_a_newcomers_commands(tmp_path, monkeypatch, capsys, page):
    from support.serving import as_command

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Name a river.\n"))
    for words in commands_in(page):
        if words[0] == "serve":
            with as_command(*words[1:]) as (_, server):
                assert server.chat(max_tokens=8).choices[0].message.content
            continue
        status, out, err = run_kvpass(capsys, *words)
        assert status == 0 and out.strip(), err


@pytest.mark.full
@pytest.mark.parametrize(
    ("page", "number"),
    [
        (page, number)
        for page in PAGES
        if page != "contributing"
        for number in range(len(python_examples(page)))
    ],
)
def test_python_examples(tmp_path, monkeypatch, capsys, page, number):
    monkeypatch.chdir(tmp_path)
    exec(python_examples(page)[number], {})
    assert capsys.readouterr().out.strip()


@pytest.mark.full
def test_the_example_of_kvpass_opt(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    export = [
        tiny(max_position_embeddings=2048) if word == "MODEL" else word for word in commands_in("passes")[0]
    ]
    assert run_kvpass(capsys, *export)[0] == 0
    assert opt.main(commands_in("passes", "kvpass-opt")[0]) == 0
    assert "util.global private mutable" in Path("cached.mlir").read_text()
