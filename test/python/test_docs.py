"""The code in the README and in the manual runs, and their links and paths lead somewhere."""

import re
import subprocess

import pytest

from launch import ROOT, STAGED_PACKAGE, environment, is_mpich, run_code, run_program

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [page for page in PAGES if page.exists()]
RANKS_FOR = {"python.md": 3}
NETLAB_SKIPPED = 77


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if code_blocks(page, language)]


@pytest.mark.parametrize("page", pages_with("python"))
def test_a_pages_python_runs_as_one_program(page):
    if page.name == "gpu.md" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this page's code needs a GPU")
    if page.name == "sharded.md" and pytest.importorskip("torch").__version__ < "2.16":
        pytest.skip("FSDP has no custom allreduce")
    run_code(RANKS_FOR.get(page.name, 2), "\n".join(code_blocks(page, "python")))


@pytest.mark.parametrize(
    ("language", "compiler", "headers"),
    [
        ("c", ["cc", "-std=c99"], ["gradwire/gradwire.h", "stdio.h"]),
        ("cpp", ["c++", "-std=c++20"], ["gradwire/gradwire.hpp"]),
    ],
)
def test_the_c_and_cpp_page(tmp_path, language, compiler, headers):
    source, program = tmp_path / f"page.{language}", tmp_path / "page"
    includes = "".join(f"#include <{header}>\n" for header in headers)
    blocks = code_blocks(ROOT / "docs" / "c-and-cpp.md", language)
    assert blocks
    source.write_text(f"{includes}int main(void) {{\n{''.join(blocks)}}}\n")
    libraries = STAGED_PACKAGE.parent / "lib"
    flags = [f"-I{ROOT}/include", f"-I{ROOT}/bindings/c/include", "-Wall", "-Werror", "-pedantic"]
    links = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lgradwire"]
    subprocess.run([*compiler, *flags, source, "-o", program, *links], check=True)
    run_program(2, program)


@pytest.mark.skipif(is_mpich(), reason="the page gives Open MPI's commands")
def test_the_cluster_pages_hostfile_and_checks(tmp_path):
    page = ROOT / "docs" / "cluster.md"
    (tmp_path / "hosts.txt").write_text(code_blocks(page, "text")[0])
    (commands,) = [block for block in code_blocks(page, "sh") if "hosts.txt" in block]
    variables = environment({"NETLAB_SLOTS": 2})
    variables["PATH"] = f"{STAGED_PACKAGE.parent / 'bin'}:{variables['PATH']}"
    job = subprocess.run(
        ["timeout", "60", ROOT / "scripts" / "netlab", "2", "none", "sh", "-ec", commands],
        cwd=tmp_path, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True,
    )  # fmt: skip
    if job.returncode == NETLAB_SKIPPED:
        pytest.skip(job.stderr)
    assert job.returncode == 0 and job.stdout.count("4 ranks on 2 hosts") == 2, job


@pytest.mark.parametrize("page", pages_with("sh"))
def test_a_pages_commands_parse_and_name_files_that_exist(page):
    commands = "".join(code_blocks(page, "sh"))
    subprocess.run(["bash", "-n"], input=commands, text=True, check=True)
    paths = re.findall(r"(?<![\w/.-])(?:scripts|bench|examples|docs)/[\w/.-]+", commands)
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_headings(page):
    prose = re.sub(r"^```.*?^```|`[^`]*`", "", page.read_text(), flags=re.M | re.S)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{file}#{anchor}"
