"""The commands under mpiexec, what they refuse, and how a job ends when a rank is lost."""

import os
import signal
import sys

import openai
import pytest

import kvpass
from kvpass.cli.main import main
from support.ranks import KVPASS, PATIENCE, assert_ends, launch, on_separate_hosts, started, url_of_server
from support.serving import NAME, Connection
from support.texts import greedy, with_words
from support.tiny_models import VOCABULARY

full = pytest.mark.full
GENERATE = ["--prompt", "w3 w4 w5", "--raw", "--max-tokens", 4, "--threads", 1]


@pytest.fixture(scope="module")
def checkpoint(tiny, made_once):
    words = [f"w{number}" for number in range(VOCABULARY)]
    return made_once("ranks-words", None, lambda folder: with_words(tiny(), folder, words))


@pytest.fixture(scope="module")
def artifact(checkpoint, compiled):
    return compiled(checkpoint, devices=2, distributed=True)


@pytest.fixture
def hosts(artifact, tmp_path):
    return on_separate_hosts(artifact, tmp_path)


def on_each(command, folders, *flags):
    return [[*KVPASS, command, folder, *flags] for folder in folders]


def test_one_device_is_no_job_and_a_job_needs_its_launcher(tiny, compiled):
    with pytest.raises(kvpass.KVPassError, match="needs several ranks"):
        kvpass.export_model(tiny(), distributed=True)
    with pytest.raises(kvpass.KVPassError, match=r"is for 2 ranks, not 1; .*mpiexec -n 2 kvpass"):
        kvpass.load(compiled(tiny(), devices=2, distributed=True))


@pytest.mark.parametrize("rank", range(3))
def test_a_launched_process_names_its_rank_and_one_warns_of_copies(
    tiny, compiled, tmp_path, capsys, monkeypatch, rank
):
    artifact, flags = compiled(tiny()), ["--prompt-ids", "3", "--max-tokens", "1"]
    monkeypatch.setenv("PMI_RANK", str(rank))
    assert main(["generate", str(artifact), *flags]) == 0
    assert capsys.readouterr().err.count("export with --distributed") == (rank == 1)
    assert main(["generate", str(tmp_path / "absent"), *flags]) == 2
    assert (f"error: on rank {rank}, {tmp_path}" in capsys.readouterr().err) == (rank > 0)


@full
def test_only_the_first_rank_answers(checkpoint, hosts):
    status, out, _ = launch(on_each("generate", hosts, *GENERATE))
    assert (status, out.split()) == (0, [f"w{each}" for each in greedy(checkpoint, [3, 4, 5], 4)])


@full
def test_verify_and_bench(hosts):
    status, out, _ = launch(on_each("verify", hosts, "--threads", 1))
    assert status == 0 and out.count("greedy tokens") == 1
    status, out, _ = launch(on_each("bench", hosts, "--prefill", 16, "--depth", 8, "--rounds", 1))
    assert status == 0 and out.count("prefill of 16 tokens") == out.count("decode at depth 8") == 1


@full
def test_an_ordinary_artifact_runs_under_a_launcher(checkpoint, compiled):
    status, out, _ = launch(on_each("generate", [compiled(checkpoint)], *GENERATE))
    assert (status, len(out.split())) == (0, 4)


def assert_refused(folders, reason):
    status, out, err = launch(on_each("generate", folders, *GENERATE), KVPASS_RANK_TIMEOUT="10")
    assert status != 0 and "w" not in out.split("=====")[0]
    assert reason in err and "Traceback" not in err


@full
@pytest.mark.parametrize("count", [1, 3])
def test_a_wrong_number_of_ranks(artifact, count):
    assert_refused([artifact] * count, f"is for 2 ranks, not {count}")


@full
def test_ranks_with_different_artifacts(artifact, tiny, compiled):
    other = compiled(tiny(), devices=2, distributed=True)
    assert_refused([artifact, other], f"on rank 1, {other} is not the export that rank 0 has")


@full
@pytest.mark.parametrize(
    ("rank", "name", "reason"),
    [
        (1, "rank1.irpa", "rank1.irpa is missing or has the wrong size; copy it"),
        (0, "rank0.vmfb", "rank0.vmfb is missing or has the wrong size; copy it"),
        (1, "manifest.json", "host1"),
    ],
)
def test_a_host_that_lacks_a_file(hosts, rank, name, reason):
    (hosts[rank] / name).unlink()
    assert_refused(hosts, reason)


INTERRUPTED = """
import signal, sys, kvpass
from kvpass.runtime.device.engine import Engine

def interrupted(*arguments):
    Engine.run = run
    for _ in range(int(sys.argv[2])):
        signal.raise_signal(signal.SIGINT)
    return run(*arguments)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
with kvpass.load(sys.argv[1], threads=1) as model:
    run, Engine.run = Engine.run, interrupted
    try:
        list(model.generate([3, 4, 5], max_tokens=4))
    except KeyboardInterrupt:
        print(*(token.id for token in model.generate([3, 4, 5], max_tokens=4)))
"""


@full
def test_a_job_outlives_one_interrupt_within_a_step_but_not_two(checkpoint, hosts):
    status, out, err = launch([[sys.executable, "-c", INTERRUPTED, folder, 1] for folder in hosts])
    assert (status, list(map(int, out.split())), err) == (0, greedy(checkpoint, [3, 4, 5], 4), "")
    status, _, err = launch([[sys.executable, "-c", INTERRUPTED, folder, 2] for folder in hosts])
    assert status != 0 and "rank 0 was interrupted within a step" in err


def serving(hosts):
    flags = ["--port", 0, "--threads", 1, "--served-model-name", NAME]
    return started(on_each("serve", hosts, *flags), KVPASS_RANK_TIMEOUT="5")


@full
def test_a_server_stops_when_asked(checkpoint, hosts):
    with serving(hosts) as job:
        text = Connection(url_of_server(job)).complete([3, 4, 5], max_tokens=4, temperature=0).choices[0].text
        assert text.split() == [f"w{each}" for each in greedy(checkpoint, [3, 4, 5], 4)]
        job.terminate()
        assert "error" not in job.communicate(timeout=PATIENCE)[1] and job.returncode == 0


@full
def test_a_silent_rank_fails_the_clients_and_ends_the_job(hosts):
    with serving(hosts) as job:
        connection = Connection(url_of_server(job))
        os.kill(job.ranks()[1], signal.SIGSTOP)
        with pytest.raises(openai.InternalServerError, match="rank 1 has been silent for 5 s"):
            connection.complete([3, 4, 5], max_tokens=4)
        assert "kvpass: error: rank 1 has been silent for 5 s; the job is ending" in assert_ends(job, 30)


@full
@pytest.mark.parametrize(
    ("rank", "number", "message"),
    [(0, signal.SIGSTOP, "rank 0 has been silent"), (1, signal.SIGKILL, "BAD TERMINATION")],
)
def test_an_idle_job_ends_too(hosts, rank, number, message):
    with serving(hosts) as job:
        url_of_server(job)
        os.kill(job.ranks()[rank], number)
        assert message in assert_ends(job, 30)
