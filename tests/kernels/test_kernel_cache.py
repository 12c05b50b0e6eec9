import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Ranker, batch, plain_sgd, slow_warnings

import compilepath
from compilepath.embedding.launch import cpp
from compilepath.errors import KernelBuildError
from compilepath.kernels.cpp import build

SOURCE = 'extern "C" long answer() { return %d; }'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILEPATH_CACHE_DIR", str(tmp_path))
    return tmp_path


def load_when_all_are_ready(barrier, answer):
    barrier.wait()
    os._exit(build.load(SOURCE % answer).answer())


def test_a_kernel_is_built_once(cache):
    assert build.load(SOURCE % 1).answer() == 1
    (library,) = cache.iterdir()
    built = library.stat()
    assert build.load(SOURCE % 1).answer() == 1
    assert library.stat().st_ino == built.st_ino and library.stat().st_mtime_ns == built.st_mtime_ns


@pytest.mark.parametrize("damage", ["empty", "truncated", "stale"])
def test_a_damaged_entry_is_rebuilt(cache, damage, tmp_path_factory, monkeypatch):
    build.load(SOURCE % 2)
    (wanted,) = cache.iterdir()
    build.load(SOURCE % 3)
    (other,) = set(cache.iterdir()) - {wanted}
    elsewhere = tmp_path_factory.mktemp("damaged")
    contents = {"empty": b"", "truncated": wanted.read_bytes()[:4000], "stale": other.read_bytes()}
    (elsewhere / wanted.name).write_bytes(contents[damage])
    monkeypatch.setenv("COMPILEPATH_CACHE_DIR", str(elsewhere))
    assert build.load(SOURCE % 2).answer() == 2


def test_processes_fill_one_cache_at_once(cache):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)
    processes = [context.Process(target=load_when_all_are_ready, args=(barrier, 4)) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [4] * 4
    assert [path.suffix for path in cache.iterdir()] == [".so"]


def test_an_unusable_cache_folder_warns_and_still_builds(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("COMPILEPATH_CACHE_DIR", os.fspath(cache / "file" / "below"))
    with pytest.warns(compilepath.SlowPathWarning, match="not writable"):
        assert build.load(SOURCE % 5).answer() == 5


@pytest.mark.usefixtures("without_inductor")
def test_a_step_warns_once_of_an_unusable_cache(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("COMPILEPATH_CACHE_DIR", os.fspath(cache / "file" / "below"))
    cpp._kernel.cache_clear()
    model = Ranker(head=lambda x: x)
    step = compilepath.compile_step(model, plain_sgd(model))
    (message,) = slow_warnings(lambda: [step(batch(seed)) for seed in range(2)])
    assert "not writable" in message


def test_threads_build_at_once_in_an_unusable_cache(cache, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("COMPILEPATH_CACHE_DIR", os.fspath(cache / "file" / "below"))
    together, answers = threading.Barrier(4), []

    def load(answer):
        together.wait()
        return build.load(SOURCE % answer).answer()

    with ThreadPoolExecutor(4) as pool:
        assert len(slow_warnings(lambda: answers.extend(pool.map(load, [8, 9, 8, 9])))) == 1
    assert answers == [8, 9, 8, 9]


@pytest.mark.filterwarnings("error")
def test_a_filled_cache_may_be_read_only(cache, monkeypatch):
    build.load(SOURCE % 6)
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # permissions do not stop root
    assert build.load(SOURCE % 6).answer() == 6


def test_the_cache_may_be_the_current_folder(cache, monkeypatch):
    monkeypatch.chdir(cache)
    monkeypatch.setenv("COMPILEPATH_CACHE_DIR", ".")
    assert build.load(SOURCE % 7).answer() == 7


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model = Ranker()
    with pytest.raises(KernelBuildError, match=r"apt-get install g\+\+"):
        compilepath.compile_step(model, plain_sgd(model))
