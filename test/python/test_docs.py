"""The code on the manual's pages for Python, C and C++ runs."""

import re
import subprocess

import pytest

from launch import ROOT, STAGED_PACKAGE, run_code, run_program


def code_blocks(page, language):
    blocks = re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S
    )
    assert blocks
    return "\n".join(blocks)


def test_the_store_page():
    run_code(2, code_blocks("store.md", "python"))


def test_the_python_page():
    run_code(3, code_blocks("python.md", "python"))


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
    source.write_text(f"{includes}int main(void) {{\n{code_blocks('c-and-cpp.md', language)}}}\n")
    libraries = STAGED_PACKAGE.parent / "lib"
    flags = [f"-I{ROOT}/include", f"-I{ROOT}/bindings/c/include", "-Wall", "-Werror", "-pedantic"]
    links = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lgradwire"]
    subprocess.run([*compiler, *flags, source, "-o", program, *links], check=True)
    run_program(2, program)
