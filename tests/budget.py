"""Which tests would take the plain run past its 5 minutes, and CI past its 50."""

import re
from collections import Counter

from tests.support.backends import HOSTS, REMOTE

_SLOW_BUT_FIRST = (
    r"trains_and_evaluates\[quickstart|simulated_gpu\[notebook_without_a_gpu_trains|submit_and_read_back",
    r"job_outlives_its_kernel\[(podman|folders)|killed_at_any_moment.*\[local|job_of_a_dead_kernel",
    r"(values_stay_and_changes|command_from_a_shell|quiet_job_is_asked|retries_run_out).*\[folders",
    r"(supervisor_of_a_deleted_job|interrupts_while_the_backend).*\[folders|deleting_a_name_twice",
    r"(cell_is_a_job_with|idle_session_saves|job_that_runs_is_attached|continue_lets).*\[local\]",
    r"work_on_another_machine\[folders-\]|rank_that_raises.*\[local---nodes|compared_by_what_differs.*\[\]",
    r"kept_value_is_fetched|new_kernel_gets_the_small|tasks_last_and|command_is_exported|environment_is_set_before",
    r"kernel_with_other_internals|every_wait_for_a_debugger|forked_worker_runs_past|breakpoint_as_last",
    r"kernels_own_gpu_is_known|card_has_the_use|background_job_says_that_it_asks|cannot_be_installed_stops",
    r"random_notebook\[0|lost_model_is_an_error|timeout_fails_the_job.*\[local|scalars_of_all_nodes.*\[local",
    r"rows_arrive_with_all|backends_own_option|remote_instances_are_used_again.*\[folders|each_run_has_a_new_process",
    r"all_ranks_start_from|interrupt_ends_a_prompt|own_modules_and_settings|plain_cells_assign|shape_is_fixed",
    r"promise\[local-(seeded_random|unchanged_input|helper_writes)",
    r"breakpoint_and_error_each.*\[local|first_was_killed\[True|interrupt_stops_a_replay|saved_job_has_no.*\[local",
    r"unseeded_generators_differ|fork_would_harm|session_holds_its_gpus|mig_slices_are_handed|further_up_the_path",
    r"read_only_checkpoints|retry_in_the_kernel_has",
)
"""A run that may be cut short begins with these, so CI always has them."""
_SLOW = (
    *_SLOW_BUT_FIRST,
    r"test_harder_case\[|promise\[local-loader|test_random_notebook\[[^0]|on_a_second_device\[tensor",
    r"(outlives_the_kernel|without_a_place_to_save|leave_it_alive|idle_session_saves|cell_is_a_job_with).*\[folders",
    r"killed_at_any_moment.*\[folders|interrupt_at_any_moment|crosses_the_link_once\[folders-2",
    r"permanent_error_fails|gone_or_broken|inherits_what_a_cold|flood_is_whole|written_for_it_works|headless_run",
    r"ddp_trains_the_notebooks_model\[--nodes|first_cell_cannot_start|ends_with_its_kernel_and_its_absence",
    r"resumes_from_its_checkpoint\[folders---keep|lie_over_the_kernels_own|first_was_killed\[False",
    r"template_and_runtimes|too_new_for_the_driver|warm_job_asks_only",
    r"(asked_once|pdb_reads).*(folders|session)|continue_lets.*folders|editor_takes_over|wide_sweep|many_updates",
    r"(live_widget|of_earlier_cells|compared_by_what_differs).*session|saved_job_has_no.*folders|leads_out.*(tmp|data)",
    r"promise\[local-(optimizer|imports_and|shell_escape|submodule|dataclass|names_in|standard_pickle|environment)",
    r"on_a_second_device\[views|large_payload_shows|large_arrays.*-200000000|old_jobs_lose|attempt_has_the_jobs",
    r"work_on_another_machine\[folders---session|checkpoint\[folders--2-1",
    r"graph_in_place\[(80|120|160)|outlives_the_kernel_and_cells_take_turns|stop_delete_and_clean|get_torchruns",
    r"as_in_a_plain_cell\[(nested deeply|an item after|both in one|an object as a key|a copy that)",
    r"promise\[local-(array_view|class_stays|function_defined|helper_reads|unused_lock|last_expression)",
    r"as_in_a_plain_cell\[(many lists|the attributes of|a key that only)|module_or_an_exception_holds",
    r"fault_in_a_backend|shared_data_crosses|what_cannot_be_debugged|rank_that_is_killed|clock_is_an_hour_off",
    r"thousands_of_containers|does_not_look_at_what_earlier|taken_name_gets|pdb_stops_in_each|damaged_job_does_not",
)
_THOROUGH = (
    r"simulated_gpu\[(model_is|matmul|default_dev|mixed|compiled|view_of|memory_f)",
    r"simulated_gpu\[(nccl|sharded_model_c|loader|device_side)",
    r"simulated_gpu\[(timing|thin|notebook_without_a_gpu_(takes|keeps)|generators|precision|tensor_sub|cupy_views)",
    r"on_a_second_device\[(change_on|notebook_without)",
    r"with_its_tensors_on_a_device\[(hooks|loader|training|optimizer.*lazy)",
    r"sample_of_the_promise\[docker-(seeded|loader)",
    r"test_fault\[(kubernetes-download|docker-download)",
    r"resumes_from_its_checkpoint\[(kubernetes---kind (pytorch|tf)job|docker---keep)",
    r"(interrupt|killed)_at_any_moment.*\[(podman|kubernetes)",
    r"sharded_model_and_its_optimizer.*\[docker|older_fsdp.*\[False|own_gpu.*\[notebook with GPUs",
    r"graph_of_a_devices_tensors.*\[lazy",
    r"across_nodes\[podman|large_payload.*\[docker|second_interrupt.*\[kubernetes|finds_by_label.*\[podman",
    r"its_user_thinks\[docker|paused_job.*3\.11\]|chosen_rank.*\[kubernetes",
    r"flood_is_whole.*\[kubernetes|loader_workers_find_notebook.*\[docker|engine_behind_ssh\[podman",
    r"large_arrays.*\[docker-200000000|summary_writer_goes_on.*\[folders|only_workers_get_gpus.*tfjob",
)

OF_HOSTS = ("test_ssh.py", "test_slurm.py", "test_slurm_faults.py")
_CORE_OF_HOSTS = (
    r"sample_of_the_promise.*(fit_changes|module_and_data|work_before|shell_char)|values_stay_and_changes|port_of_any_node|break_read_step|scalars_of_all_nodes"
    r"|command_from_a_shell|test_tutorial|inputs_leave_while.*-\]|fine_tune_runs_twice.*lora-ssh"
    r"|shows_its_time_limit"
)
"""Of the tests that SSH hosts and Slurm share with other backends, CI runs only these there."""


def most_telling_first(items):
    """For a run that may be cut short: it takes a test of each file and backend in turn, the `core` ones first."""
    seen, places = Counter(), {}
    for item in sorted(items, key=lambda item: not item.get_closest_marker("core")):
        backend = next((mark.name for mark in item.iter_markers() if mark.name in (*REMOTE, *HOSTS)), "")
        places[item] = (seen[item.path, backend], not backend)
        seen[item.path, backend] += 1
    return sorted(items, key=lambda item: (not _is_among(_SLOW_BUT_FIRST, item.name), places[item]))


def is_core_of_hosts(test_id):
    return bool(re.search(_CORE_OF_HOSTS, test_id))


def is_beyond_the_plain_run(test_id):
    return is_beyond_ci(test_id) or _is_among(_SLOW, test_id)


def is_beyond_ci(test_id):
    return _is_among(_THOROUGH, test_id)


def _is_among(patterns, test_id):
    return any(re.search(pattern, test_id) for pattern in patterns)
