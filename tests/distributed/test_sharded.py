"""Sharded models on real gloo ranks over loopback. The cases are in ranks/cases.py, and share one launch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# With their numbers of ranks, in the order they run.
CASES = {
    "tables_on_two_hosts_match_stock": 4,
    "groups_that_each_hold_all_tables_match_stock": 4,
    "weights_uneven_shards_accumulation_and_clipping": 3,
    "one_graph_serves_every_placement_and_batch": 2,
    "the_pipeline_trains_each_batch_once": 2,
    "a_loop_of_ones_own_trains_and_evaluates": 2,
    "sequences_match_the_expanded_batch": 2,
    "the_finder_follows_steps_and_leaves_no_trace": 2,
    "an_input_made_in_the_forward_pass_runs_unpipelined": 2,
    "a_size_is_not_taken_for_a_constant": 2,
    "fbgemms_optimizers_and_schedules_match_stock": 2,
    "other_optimizers_take_the_slow_route_and_stock_still_works": 2,
    "ranks_may_take_different_routes": 2,
    "what_is_not_compiled_runs_on_stocks_path": 2,
    "plain_data_parallel_models_average_their_tables": 2,
    "a_step_under_plain_data_parallel_is_one_graph": 2,
    "the_backend_alone_runs_sharded_modules_on_stocks_path": 2,
    "a_dense_part_under_fully_shard_matches_stock": 2,
    "quantized_collectives_match_stock_in_half_the_bytes": 2,
    "inductor_rounds_as_stock_and_overlaps_the_reduction": 2,
    "position_weights_train_beside_their_shards": 2,
    "managed_collision_evicts_as_stock": 2,
    "managed_collision_checkpoints_move_both_ways": 2,
    "an_eviction_for_a_bad_batch_is_taken_back": 1,
    "explain_and_the_assertions_leave_a_sharded_model_as_it_was": 2,
    "checkpoints_move_between_stock_and_compiled_runs": 2,
    "a_checkpoint_resumes_on_one_rank": 1,
    "the_example_learns_and_is_cut_short_while_it_saves": 2,
    "the_example_resumes_on_one_rank_with_the_same_losses": 1,
    "a_rank_that_hangs_makes_the_other_raise": 2,
    "a_dead_rank_ends_the_other": 2,
}


def test_ranks(tmp_path):
    """One test, so that parallel workers do not each launch the ranks."""
    main, names = Path(__file__).parents[1] / "ranks" / "main.py", [f"{name}:{ranks}" for name, ranks in CASES.items()]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, main, tmp_path, str(rank), *names], env=environment)
        for rank in range(max(CASES.values()))
    ]
    try:
        codes = [rank.wait(timeout=3600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    files = [tmp_path / f"{name}.{rank}" for name, count in CASES.items() for rank in range(count)]
    outcomes = {file.name: file.read_text() if file.exists() else "did not finish" for file in files}
    if failures := [f"{name}: {outcome}" for name, outcome in outcomes.items() if outcome]:
        pytest.fail("\n".join(failures), pytrace=False)
    assert not any(codes)
