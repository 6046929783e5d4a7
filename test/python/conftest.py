"""Runs each suite_*.py under mpirun, once for each rank count in its `RANKS = (1, 2, 3, 4)`.

Every rank runs a suite's tests in the same order, with gradwire initialised. One launch serves
the whole file, because starting MPI and importing PyTorch cost more than most tests. To run part
of a suite, launch it yourself: `mpirun -n 2 python -m pytest test/python/suite_api.py -k join`.
A test_*.py is an ordinary module, whose tests start jobs of their own through launch.py.
"""

import ast
import re
import sys

import pytest

import launch

sys.path.append(str(launch.STAGED_PACKAGE))


class SuiteRun(pytest.Item):
    def __init__(self, *, ranks, **keywords):
        super().__init__(**keywords)
        self.ranks = ranks

    def runtest(self):
        options = ["-x", "-q", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
        # A rank that falls out of step is then named well before the launcher gives up.
        deadline = {"GRADWIRE_TIMEOUT_SECONDS": 120}
        job = launch.run_python(
            self.ranks, "-m", "pytest", *options, self.path, env=deadline, timeout=600
        )
        if " passed" not in job.stdout:
            pytest.skip(re.findall(r"SKIPPED.*?: (.*)", job.stdout)[0])

    def repr_failure(self, excinfo, style=None):
        return str(excinfo.value)

    def reportinfo(self):
        return self.path, 0, f"{self.path.name} on {self.name}"


class Suite(pytest.File):
    def collect(self):
        # Read rather than imported: the launching process needs none of the suite's imports.
        for node in ast.parse(self.path.read_text()).body:
            match node:
                case ast.Assign(targets=[ast.Name(id="RANKS")], value=counts):
                    return [
                        SuiteRun.from_parent(self, name=f"{ranks}_ranks", ranks=ranks)
                        for ranks in ast.literal_eval(counts)
                    ]
        raise self.CollectError(f"{self.path.name} must list its rank counts: RANKS = (1, 2)")


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.name.startswith("suite_") and not launch.in_job():
        return Suite.from_parent(parent, path=module_path)
    return None


@pytest.fixture(scope="module", autouse=True)
def _initialised_in_a_job():
    if launch.in_job():
        import gradwire

        gradwire.init()
