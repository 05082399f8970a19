"""Batch assignment and worker counts, with simulated workers and a fake clock."""

from collections import Counter
from dataclasses import replace

import pytest

from brainmgf.errors import InputError, SweepError
from brainmgf.execution.batching import CpuQueue
from brainmgf.execution.capacity import Capacity, Resources
from brainmgf.execution.dispatcher import Dispatcher
from brainmgf.execution.jobs import AttributionJob, PermutationJob, TrainingJob
from brainmgf.execution.messages import ExecutionOptions, LogMessage, WorkerInfo
from brainmgf.planning.outcome import PermutationResult
from support import helpers
from support.helpers import create_small_fit, create_study_content
from trainables.types import Result

FIT = create_small_fit()
AUTOSCALED = Capacity(Resources(), Resources(cores=32, gpus=8))


def make_jobs(count, variant, prefers_gpu, **settings):
    return [
        TrainingJob(
            id=f"{variant} {index}",
            fit=replace(FIT, settings=FIT.settings | settings),
            prefers_gpu=prefers_gpu,
            variant=variant,
            description=f"fold {index}",
        )
        for index in range(count)
    ]


def make_network_jobs(count, variant="net", **settings):
    return make_jobs(count, variant, prefers_gpu=True, **settings)


def make_linear_jobs(count):
    return make_jobs(count, "linear", prefers_gpu=False)


class Simulation:
    """A dispatcher whose workers start on request and complete jobs when the test says so."""

    def __init__(self, capacity, jobs=(), address="head:6379", **options):
        self.now, self.messages = 0, []
        options = ExecutionOptions(address, **options)
        self.dispatcher = Dispatcher(options, capacity, self.messages.append, lambda: self.now)
        if jobs:
            self.dispatcher.submit_jobs(jobs)

    def request_workers(self):
        return list(iter(self.dispatcher.request_worker, None))

    def assign_batches(self, gpu_error=""):
        for worker in self.request_workers():
            error = gpu_error if worker.resource == "GPU" else ""
            self.dispatcher.register_worker(worker, WorkerInfo("node", gpu_error=error))
        return dict(self.dispatcher.assign_batches())

    def complete_batch(self, worker, **fields):
        results = [(job_id, Result(seconds=1, **fields)) for job_id in worker.jobs]
        self.dispatcher.complete_jobs(worker, results)

    def acknowledge_reports(self):
        self.dispatcher.acknowledged_count = sum(isinstance(m, list) for m in self.messages)

    def kill_and_restart(self, worker, is_node_lost=False):
        self.dispatcher.retry_jobs(self.dispatcher.record_failure(worker), is_node_lost)
        self.dispatcher.register_worker(worker, WorkerInfo("node"))

    @property
    def log(self):
        return [message.text for message in self.messages if isinstance(message, LogMessage)]

    @property
    def results(self):
        return dict(item for m in self.messages if isinstance(m, list) for item in m)


def get_sizes(batches):
    return sorted(map(len, batches.values()))


def count_resources(workers):
    return Counter(worker.resource for worker in workers)


def test_cpu_batches_shrink_to_single_jobs():
    queue, sizes = CpuQueue(), []
    queue.add_jobs(make_linear_jobs(100))
    while queue.load:
        sizes.append(len(queue.pop_batch(2)))
    assert sizes == sorted(sizes, reverse=True) and sum(sizes) == 100
    assert len(sizes) < 20 and sizes[-4:] == [1] * 4


def test_one_worker_uses_the_gpu_and_the_other_cores_run_cpu_jobs():
    jobs = make_network_jobs(40) + make_network_jobs(7, "wide", hidden=64) + make_linear_jobs(500)
    batches = Simulation(Capacity(Resources(64, 1)), jobs, address=None).assign_batches()
    assert count_resources(batches) == {"GPU": 1, "CPU": 63}
    for worker, batch in batches.items():
        assert {job.prefers_gpu for job in batch} == {worker.resource == "GPU"}
        assert worker.resource == "CPU" or len(batch) == 47


@pytest.mark.parametrize(
    ("stack_sizes", "expected"),
    [([20], [20]), ([63], [63]), ([20, 20, 20, 20], [20, 20, 40]), ([496], [62] * 8)],
)
def test_eight_gpus_receive_complete_stacks_and_split_only_large_ones(stack_sizes, expected):
    simulation = Simulation(Capacity(Resources(cores=64, gpus=8)))
    for width, count in enumerate(stack_sizes):
        simulation.dispatcher.submit_jobs(make_network_jobs(count, str(width), hidden=width))
    batches = simulation.assign_batches()
    simulation.now += 3
    assert get_sizes(batches | simulation.assign_batches()) == expected


@pytest.mark.parametrize(("fit_count", "gpu_count"), [(5, 1), (500, 1), (600, 2), (9000, 8)])
def test_each_new_gpu_node_needs_a_minimum_load(fit_count, gpu_count):
    simulation = Simulation(AUTOSCALED, make_network_jobs(fit_count) + make_linear_jobs(2000))
    assert count_resources(simulation.request_workers()) == {"GPU": gpu_count, "CPU": 1}


def test_the_launcher_limits_apply_per_node_type_and_in_total():
    node_types = {
        "head": {"resources": {"CPU": 2}},
        "gpu": {"resources": {"CPU": 8, "GPU": 4}, "max_workers": 2},
        "cpu": {"resources": {"CPU": 16}},
        "disabled": {"resources": {"CPU": 8, "GPU": 8}, "max_workers": 0},
    }
    config = {"available_node_types": node_types, "head_node_type": "head", "max_workers": 3}
    assert Resources.from_launcher_config(config) == Resources(34, 8, cpu_node_cores=50)
    assert Resources.from_launcher_config({}) == Resources()


def test_an_idle_gpu_waits_for_the_complete_search_round():
    simulation = Simulation(Capacity(Resources(cores=4, gpus=1)), make_network_jobs(8))
    (worker,) = simulation.assign_batches()
    simulation.dispatcher.submit_jobs(make_network_jobs(4, "early"))
    simulation.complete_batch(worker)
    assert not simulation.assign_batches()
    simulation.dispatcher.submit_jobs(make_network_jobs(4, "late"))
    simulation.acknowledge_reports()
    assert get_sizes(simulation.assign_batches()) == [8]


def test_lost_nodes_count_against_no_job_and_split_no_stack():
    simulation = Simulation(AUTOSCALED, make_network_jobs(500))
    for _ in range(10):
        batches = simulation.assign_batches()
        assert get_sizes(batches) == [500]
        simulation.kill_and_restart(*batches, is_node_lost=True)
    assert not simulation.results and "node was lost" in simulation.log[-1]


def test_bisection_isolates_the_job_that_crashes_gpu_workers():
    simulation = Simulation(Capacity(Resources(cores=4, gpus=1)), make_network_jobs(512))
    batch_count = 0
    while batches := simulation.assign_batches():
        (worker,), batch_count = batches, batch_count + 1
        if "net 77" in worker.jobs:
            simulation.kill_and_restart(worker)
        else:
            simulation.complete_batch(worker)
    statuses = Counter(result.status for result in simulation.results.values())
    assert statuses == {"finished": 511, "failed": 1}
    assert "died 3 times" in simulation.results["net 77"].error
    assert batch_count == 1 + 2 * 9 + 2  # the first batch, two per bisection, and two retries


def test_a_crashing_job_fails_with_the_result_type_of_its_job_type():
    attribution = AttributionJob.from_training_job(make_linear_jobs(1)[0], {})
    jobs = [attribution, PermutationJob(id="null", compute_scores=list)]
    simulation = Simulation(Capacity(Resources(cores=1)), jobs)
    while batches := simulation.assign_batches():
        simulation.kill_and_restart(*batches)
    assert isinstance(simulation.results["null"], PermutationResult)
    assert simulation.results[attribution.id].arrays == {}
    assert all("died 3 times" in result.error for result in simulation.results.values())


def test_repeated_startup_failures_end_the_sweep():
    simulation = Simulation(Capacity(Resources(cores=1)), make_linear_jobs(1))
    (worker,) = simulation.request_workers()
    for _ in range(3):
        simulation.dispatcher.record_failure(worker)
    simulation.dispatcher.check_startup_failures()
    simulation.dispatcher.record_failure(worker)
    with pytest.raises(SweepError, match="crash at startup"):
        simulation.dispatcher.check_startup_failures()


def test_a_failed_worker_is_not_restarted_without_jobs():
    simulation = Simulation(AUTOSCALED, make_network_jobs(1))
    (worker,) = simulation.assign_batches()
    simulation.complete_batch(worker)
    simulation.dispatcher.record_failure(worker)
    assert not simulation.dispatcher.has_worker(worker) and not simulation.request_workers()


def test_subfits_train_on_the_gpu_and_only_their_parent_is_reported():
    parents = {name: replace(FIT, id=name) for name in ("ab", "cd")}
    jobs = [TrainingJob(id=name, fit=fit) for name, fit in parents.items()]
    simulation = Simulation(Capacity(Resources(cores=3, gpus=1)), jobs)
    for worker, (job,) in simulation.assign_batches().items():
        subfits = [replace(FIT, id=letter) for letter in job.id]
        simulation.complete_batch(worker, status="waiting", subfits=subfits)
    ((worker, batch),) = simulation.assign_batches().items()
    assert worker.resource == "GPU" and sorted(job.fit.id for job in batch) == list("abcd")
    results = [
        (job.id, Result(node=job.fit.id, seconds=1, log_messages=[job.fit.id])) for job in batch
    ]
    simulation.dispatcher.complete_jobs(worker, results[::-1])
    assert not simulation.results
    for worker, (job,) in simulation.assign_batches().items():
        assert worker.resource == "CPU"
        simulation.complete_batch(
            worker, node="".join(result.node for result in job.fit.subfit_results)
        )
    assert simulation.results.keys() == parents.keys()
    for name, result in simulation.results.items():
        assert (result.node, result.seconds, sorted(result.log_messages)) == (name, 4, list(name))


def test_idle_and_unneeded_workers_are_released_on_a_cluster():
    simulation = Simulation(AUTOSCALED, make_network_jobs(600) + make_linear_jobs(1))
    started, pending, cpu_worker = simulation.request_workers()
    for worker in (started, cpu_worker):
        simulation.dispatcher.register_worker(worker, WorkerInfo("node"))
    while started in simulation.assign_batches():
        simulation.complete_batch(started)
        simulation.acknowledge_reports()
        assert not simulation.dispatcher.remove_surplus_workers()
    simulation.now += 60
    assert len(simulation.results) == 600
    assert {*simulation.dispatcher.remove_surplus_workers()} == {started, pending}


def test_a_surplus_gpu_gets_no_batch_while_the_first_is_between_trials():
    simulation = Simulation(Capacity(Resources(cores=4, gpus=2)), make_network_jobs(64))
    first, second = simulation.assign_batches()
    for worker in (first, second):
        simulation.complete_batch(worker)
    simulation.acknowledge_reports()
    simulation.dispatcher.suspend_worker(first)
    simulation.dispatcher.submit_jobs(make_network_jobs(4, "next"))
    assert not simulation.assign_batches()
    simulation.dispatcher.register_worker(first, WorkerInfo("node"))
    assert list(simulation.assign_batches()) == [first]


def test_a_stalled_sweep_reports_the_missing_resource():
    simulation = Simulation(Capacity(Resources(cores=8, gpus=1)), make_network_jobs(5))
    simulation.request_workers()
    simulation.dispatcher.report_stalls()
    assert len(simulation.log) == 1
    simulation.now += 120
    for _ in range(2):
        simulation.dispatcher.report_stalls()
    assert simulation.log[1:] == [
        "Waiting for a free GPU (2 min so far): `ray status` shows the resources in use."
    ]
    simulation.dispatcher.update_capacity(Capacity(Resources(cores=4)))
    simulation.now += 300
    simulation.dispatcher.report_stalls()
    assert "the cluster has none" in simulation.log[-1] and "--device cpu" in simulation.log[-1]


def test_queued_networks_move_to_a_gpu_that_joins_the_cluster():
    simulation = Simulation(Capacity(Resources()), make_network_jobs(5))
    simulation.dispatcher.update_capacity(Capacity(Resources(cores=4, gpus=1)))
    ((worker, batch),) = simulation.assign_batches().items()
    assert (worker.resource, len(batch)) == ("GPU", 5) and "A GPU has joined" in simulation.log[-1]


def test_a_hanging_job_is_reported_at_doubling_intervals():
    simulation = Simulation(Capacity(Resources(cores=2)), make_linear_jobs(2), address=None)
    first, _ = simulation.assign_batches()
    simulation.complete_batch(first)
    for simulation.now in range(0, 1500, 10):
        simulation.dispatcher.report_stalls()
    assert [text.partition(". If")[0] for text in simulation.log[1:]] == [
        f"Still running after {minutes} min on node: linear (fold 1)" for minutes in (5, 10, 20)
    ]


def test_an_unusable_local_gpu_is_excluded_and_the_other_is_used():
    simulation = Simulation(Capacity(Resources(8, 2)), make_network_jobs(100), address=None)
    unusable, usable = simulation.request_workers()
    simulation.dispatcher.register_worker(unusable, WorkerInfo("node", gpu_error="too old."))
    simulation.dispatcher.register_worker(usable, WorkerInfo("node", gpu_name="L4"))
    ((worker, batch),) = simulation.assign_batches().items()
    assert (worker, len(batch)) == (usable, 100)
    assert simulation.log == [
        "Training on this machine: networks on 1 GPU (L4), the rest on 8 CPU cores.",
        "A GPU is excluded: too old.",
    ]


def test_the_device_option_is_applied_or_rejected():
    with_gpu = Capacity(Resources(cores=2, gpus=1))
    simulation = Simulation(with_gpu, make_network_jobs(5), device="cpu")
    assert count_resources(simulation.assign_batches()) == {"CPU": 2}
    assert simulation.log == ["Training on the cluster: 2 CPU cores."]
    for address in (None, "head:6379"):
        with pytest.raises(InputError, match=r"--device cuda: .* has no GPU"):
            Simulation(Capacity(Resources(cores=2)), address=address, device="cuda")
    jobs = make_network_jobs(5) + make_linear_jobs(1)
    simulation = Simulation(with_gpu, jobs, address=None, device="cuda")
    with pytest.raises(InputError, match="--device cuda: an old driver"):
        simulation.assign_batches(gpu_error="an old driver")


def test_the_vectorisation_benchmark_accounts_for_every_network(cohort):
    design = helpers.build_design(
        create_study_content(
            cohort, search={"space": "wide", "trials": 8}, validation={"inner_folds": 5}
        )
    )
    batches = helpers.import_benchmark("stacks").simulate_gpu_batches(design, gpus=1)
    assert [len(batch) for batch in batches] == [15 * 5, 15 * 3]  # two rounds on 3 x 5 inner splits
