"""Users' files are importable by child processes, and their failures are messages."""

from functools import partial

import pytest

import rlhf.rewards
from rlhf import UserError
from rlhf.user_code import blamed_on, import_named, reference_to
from tests import tiny
from tests.launching import finish, start

POOLED = """
import multiprocessing

def square(number):
    return number * {factor}

def squares(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map(square, [1, 2])
"""


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_pool_finds_functions_in_files_whose_names_are_taken(tmp_path, method):
    functions = []
    for factor in (2, 3):
        (file := tmp_path / f"v{factor}.0" / "random.py").parent.mkdir()
        file.write_text(POOLED.format(factor=factor))
        functions += [import_named(f"{file}:{name}", "reward") for name in ("squares", "square")]
    assert [functions[0](method), functions[2](method)] == [[2, 4], [3, 6]]


INTERRUPTED = """
import multiprocessing, os, signal
from rlhf.parallel.signals import deferred_stops
from rlhf.user_code import shield_pool_workers
shield_pool_workers()
with deferred_stops(), multiprocessing.get_context("forkserver").Pool(1) as pool:
    worker = pool.apply(os.getpid)
    os.killpg(0, signal.SIGINT)
    assert pool.apply_async(os.getpid).get(20) == worker
"""


def test_a_fork_servers_worker_outlives_ctrl_c():
    assert "Traceback" not in finish(start("-c", INTERRUPTED, start_new_session=True))


def test_an_exit_is_a_failure_that_names_its_line(tmp_path):
    (file := tmp_path / "leaves.py").write_text("import sys\nsys.exit(0)")
    with pytest.raises(UserError, match=r"called sys.exit\(0\) \(.*leaves.py, line 2\)"):
        import_named(f"{file}:f", "reward")
    with pytest.raises(UserError, match="The reward called sys"), blamed_on("The reward"):
        raise SystemExit


def test_a_reference_brings_back_the_same_callable_or_says_that_it_cannot():
    assert import_named(reference_to(rlhf.rewards.length), "reward") is rlhf.rewards.length
    assert reference_to(tiny.mean_id) == f"{tiny.__file__}:mean_id"
    from_format_1 = f"{tiny.__file__}:mean_id((), {{'key': 'sk-1:2'}})"
    for code in (partial(tiny.mean_id, key="sk-1"), lambda key="sk-1": [], from_format_1):
        assert "sk-1" not in reference_to(code)
        with pytest.raises(UserError, match="Give it again"):
            import_named(reference_to(code), "reward")
