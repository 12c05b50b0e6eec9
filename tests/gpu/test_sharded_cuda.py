"""Sharded models on one CUDA device, over gloo."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("torchrec")

import sharded_jobs

pytestmark = pytest.mark.filterwarnings("error::compilepath.errors.SlowPathWarning")


@pytest.mark.quick
def test_the_pipeline_trains_like_eager_and_never_drains(one_rank):
    sharded_jobs.pipeline()


@pytest.mark.quick
def test_a_variable_batch_that_is_on_the_device_already_is_replayed(one_rank):
    sharded_jobs.pipeline("reduce-overhead", variable=True, on_device=True)


def test_a_step_that_is_given_its_batch_on_the_host_never_drains(one_rank):
    sharded_jobs.step_from_the_host()


def test_a_compiled_model_trains_in_a_loop_of_ones_own(one_rank):
    sharded_jobs.own_loop()


def test_sequences_train_through_the_pipeline(one_rank):
    sharded_jobs.sequences()


def test_weighted_column_shards_are_replayed_with_accumulation(one_rank):
    sharded_jobs.weighted_columns_with_accumulation()


def test_two_ranks_replay_between_their_collectives(gpu, tmp_path):
    python = [sys.executable, "-m", "simcuda"] if "simcuda" in sys.modules else [sys.executable]
    command = [*python, sharded_jobs.__file__, tmp_path / "store"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank, "2", "replayed_pipeline"], env=environment) for rank in "01"]
    try:
        assert [rank.wait(timeout=900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
