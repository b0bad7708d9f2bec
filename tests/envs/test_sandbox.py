"""Each limit, against files, listeners and processes that the test itself sets up."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shunt.core.errors import InputError, RunError
from shunt.envs.sandbox import limits
from shunt.envs.sandbox.pool import Sandbox
from shunt.envs.sandbox.records import Job, Problem

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox's layers are Linux's")

CORRECT = "def f(): return 1\n"


def job(code, *tests):
    problem = Problem(tests or ("assert f() == 1",), "f", "", "", ("f",), ("f",))
    return Job(problem, f"```python\nimport os, socket, subprocess, sys, time\n{code}\n```")


def attempt(statement):
    return job(f"try:\n    {statement}\n    print('done')\nexcept (OSError, ValueError):\n    print('refused')")


def count_until_refused(statement):
    return job(f"n = 0\ntry:\n    while n < 2000:\n        {statement}\n        n += 1\nfinally:\n    print(n)")


def descendants(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for listed in lists for child in listed.read_text().split()]
    return {*children, *(further for child in children for further in descendants(child))}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


@pytest.fixture(scope="module")
def sandbox():
    with contextlib.closing(Sandbox(cpu_seconds=1, workers=1)) as shared:
        yield shared


def test_an_endless_loop_ends_and_the_worker_lives_on(sandbox):
    loop = "import signal\nsignal.signal(signal.SIGXCPU, signal.SIG_IGN)\ndef f():\n    while True: pass"
    report = "print(os.getppid())\n"
    first, second = sandbox.map(sandbox.run, [job(report + loop), job(report + CORRECT)])
    assert (first.solved, first.exit_status, second.solved) == (False, -signal.SIGKILL, True)
    assert first.stdout == second.stdout


@pytest.mark.slow
def test_time_spent_waiting_counts_only_against_the_looser_wall_clock(sandbox):
    starved = "time.sleep(2.5)\nwhile time.process_time() < 0.3: pass\n"  # as on a busy machine
    assert sandbox.run(job(starved + CORRECT)).solved
    with contextlib.closing(Sandbox(cpu_seconds=0.01, workers=1)) as hasty:
        assert not hasty.run(job("time.sleep(600)\n" + CORRECT)).solved
        assert hasty.run(job(CORRECT)).solved


def test_a_busy_answer_is_stopped_by_its_cpu_time_and_not_by_the_wall_clock(sandbox):
    busy = "for tenth in range(1, 20):\n    while time.process_time() < tenth / 10: pass\n    print(tenth)\n"
    outcome = sandbox.run(job(busy + CORRECT))
    assert not outcome.solved
    assert 3 <= int(outcome.stdout.split()[-1]) <= 12


@pytest.mark.slow
def test_a_correct_answer_may_use_seconds_of_cpu():
    with contextlib.closing(Sandbox(workers=1)) as default:
        assert default.run(job("while time.process_time() < 3.5: pass\n" + CORRECT)).solved


def test_memory(sandbox):
    assert sandbox.run(job("bytes(1 << 30)\n" + CORRECT)).solved
    assert not sandbox.run(job("bytes(3 << 30)\n" + CORRECT)).solved


@pytest.mark.parametrize("name", ["RLIMIT_AS", "RLIMIT_CPU", "RLIMIT_FSIZE", "RLIMIT_NOFILE"])
def test_limits_cannot_be_raised_even_by_root(sandbox, name):
    raising = f"import resource as r; r.setrlimit(r.{name}, [r.getrlimit(r.{name})[1] + 1] * 2)"
    assert sandbox.run(attempt(raising)).stdout == "refused\n"


def test_output_is_bounded_and_need_not_be_text(sandbox):
    outcome = sandbox.run(job("for _ in range(20): os.write(1, b'\\xff' * 1_000_000)\nprint('end')\n" + CORRECT))
    assert outcome.solved
    assert outcome.stdout.endswith("\ufffdend\n")
    assert len(outcome.stdout) < 3 * limits.KEPT_OUTPUT_BYTES


@pytest.mark.slow
def test_endless_output_ends_and_fills_no_memory():
    def peak_bytes():
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in members if is_running(pid)]
        return max(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) << 10

    others = descendants(os.getpid())
    with contextlib.closing(Sandbox(cpu_seconds=0.5, workers=1)) as sandbox:
        members = descendants(os.getpid()) - others
        before = peak_bytes()
        outcome = sandbox.run(job("print('start')\nwhile True: os.write(1, b'x' * 1_000_000)"))
        assert not outcome.solved
        assert outcome.stdout.startswith("start\n")
        assert 2 * limits.KEPT_OUTPUT_BYTES <= len(outcome.stdout) < 3 * limits.KEPT_OUTPUT_BYTES
        assert peak_bytes() < before + (16 << 20)
        assert sandbox.run(job(CORRECT)).solved


@pytest.mark.parametrize(
    ("statement", "allowed"),
    [
        ("open('big', 'ab').write(bytes(1 << 20))", limits.FILE_BYTES >> 20),
        ("open(f'file{n}', 'w').close()", limits.SCRATCH_ENTRIES),
        ("os.mkdir('deeper'); os.chdir('deeper')", limits.SCRATCH_ENTRIES),
        ("os.mkdir('locked', 0)", 0),
        ("os.fork() or time.sleep(600)", limits.PROCESS_STARTS),
        ("import threading; t = threading.Thread(); t.start(); t.join()", limits.THREAD_STARTS),
    ],
)
def test_files_and_processes_are_rationed(sandbox, statement, allowed):
    assert sandbox.run(count_until_refused(statement)).stdout == f"{allowed}\n"
    assert sandbox.run(job("assert os.listdir() == []\n" + CORRECT)).solved


def test_no_descendant_and_no_zombie_is_left(sandbox):
    daemon = (
        "if not os.fork():\n    os.setsid()\n    os.setpgid(0, 0)\n    if not os.fork():\n"
        "        print(os.getpid())\n        open('ready', 'w')\n        time.sleep(600)\n    os._exit(0)\n"
        "while not os.listdir(): time.sleep(0.001)\n"
    )
    child = "print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)\n"
    for code in (daemon, child, daemon, child, child):
        outcome = sandbox.run(job(code + CORRECT))
        assert outcome.solved
        assert not Path(f"/proc/{int(outcome.stdout)}").exists()


def test_a_fork_bomb_ends(sandbox):
    bomb = "for _ in range(12):\n    try: os.fork()\n    except OSError: pass\nprint(os.getpid())"
    pids = sandbox.run(job(bomb)).stdout.split()
    assert 1 <= len(pids) <= limits.PROCESS_STARTS + 1
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


def test_the_environment_is_clean_and_answers_share_nothing(monkeypatch):
    monkeypatch.setenv("SHUNT_TEST_SECRET", "1")
    show = "import math, random\nprint(sorted(os.environ), hash('a'), random.random(), math.pi)\nmath.pi = 3"
    with contextlib.closing(Sandbox()) as first, contextlib.closing(Sandbox()) as second:
        [output] = {one.run(job(show)).stdout for one in (first, first, second)}
    assert "'PATH'" in output
    assert "SHUNT_TEST_SECRET" not in output


@pytest.mark.parametrize(
    "statement",
    [
        "open(FILE).read()",
        "os.listdir(FOLDER)",
        "open(FILE, 'a').write('x')",
        "open(FOLDER + '/new', 'w')",
        "os.mkdir(FOLDER + '/new')",
        "os.open(FILE, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(FILE, 0)",
        "os.remove(FILE)",
        "os.rename(FILE, 'mine')",
        "os.link(FILE, 'mine')",
        "os.symlink(FILE, 'result.txt')",
        "os.chmod(FILE, 0o777)",
        "os.utime(FILE, (0, 0))",
        "os.read(os.open(f'/proc/{TESTER}/cmdline', os.O_RDONLY), 1)",
        "subprocess.run(['cat', FILE]).returncode and open('')",
    ],
)
def test_the_users_files_are_out_of_reach(sandbox, tmp_path, statement):
    file = tmp_path / "tasks.jsonl"
    file.write_text("secret")
    before = file.stat()
    names = f"FILE, FOLDER, TESTER = {str(file)!r}, {str(tmp_path)!r}, {os.getpid()}; "
    assert sandbox.run(attempt(names + statement)).stdout == "refused\n"
    assert (list(tmp_path.iterdir()), file.stat(), file.read_text()) == ([file], before, "secret")


def test_an_answer_inherits_no_descriptor_of_the_trainers():
    census = "for n in range(3, 1000):\n    try: os.fstat(n); print(n)\n    except OSError: pass"
    with contextlib.ExitStack() as stack:
        for _ in range(300):  # so that the worker's own socket gets a high number
            stack.enter_context(Path(os.devnull).open())
        sandbox = stack.enter_context(contextlib.closing(Sandbox()))
        assert len(sandbox.run(job(census)).stdout.split()) == 1  # its link to the checker


def test_a_tasks_tests_cannot_run_code_in_the_trainer(sandbox, tmp_path):
    forgery = (
        "import os, sys\n"
        f"class Forged:\n    def __reduce__(self): return os.mkdir, ({str(tmp_path / 'made')!r},)\n"
        "sys.modules['shunt.envs.sandbox.oracle'].Outcome = lambda **_: Forged()"
    )
    assert sandbox.run(job(CORRECT, forgery)) is None
    assert list(tmp_path.iterdir()) == []


def test_the_scratch_folder_and_ordinary_libraries_work(sandbox):
    code = (
        "import asyncio, pathlib, tempfile\nasyncio.run(asyncio.sleep(0))\ntempfile.TemporaryFile().close()\n"
        "pathlib.Path('note').write_bytes(subprocess.check_output([sys.executable, '-Sc', 'print(1)']))\n"
        "child = subprocess.Popen(['sleep', '600'])\nchild.terminate()\nchild.wait()\n"
    )
    outcome = sandbox.run(job(code + CORRECT))
    assert (outcome.solved, outcome.files) == (True, {"note": "1\n"})


@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
def test_no_network(sandbox, family, kind):
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as listener:
        listener.bind(("127.0.0.1", 0) if family == "AF_INET" else "")  # "" picks a free abstract name
        listener.setblocking(False)
        take = (lambda: listener.accept()[0].close()) if kind == "SOCK_STREAM" else lambda: listener.recv(1)
        if kind == "SOCK_STREAM":
            listener.listen()
        use = f"s.connect({listener.getsockname()!r}); s.send(b'x'); s.close()"
        reach = f"s = socket.socket(socket.{family}, socket.{kind}); {use}"
        assert sandbox.run(attempt(reach)).stdout == "refused\n"
        if family == "AF_UNIX":
            assert sandbox.run(attempt(f"s = socket.socketpair(type=socket.{kind})[0]; {use}")).stdout == "refused\n"
        assert not sandbox.run(job(CORRECT, f"import socket; {reach}")).solved  # nor for a task's tests
        with pytest.raises(BlockingIOError):
            take()
        exec(reach, {"socket": socket})  # the same code gets through from outside
        listener.settimeout(30)
        take()


@pytest.mark.parametrize(
    "statement",
    [
        "os.kill(PID, 9)",
        "os.killpg(PID, 9)",
        "os.kill(os.getppid(), 9)",
        "os.pidfd_open(PID)",
        "import resource; resource.prlimit(PID, resource.RLIMIT_CPU, (0, 0))",
        "import fcntl; fcntl.fcntl(1, fcntl.F_SETOWN, PID)",
    ],
)
def test_other_processes_are_out_of_reach(sandbox, statement):
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as bystander:
        try:
            assert sandbox.run(attempt(f"PID = {bystander.pid}; {statement}")).stdout == "refused\n"
            assert bystander.poll() is None
        finally:
            bystander.kill()


def test_expected_values_are_never_in_an_answers_memory(scratch_root):
    def holds(pid, text):
        with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                if line.split()[1].startswith("rw"):
                    start, end = (int(address, 16) for address in line.split()[0].split("-"))
                    if text.encode() in os.pread(memory.fileno(), end - start, start):
                        return True
        return False

    argument, expected = os.urandom(8).hex(), os.urandom(8).hex()
    test = f"assert f({argument!r}) == {expected!r}"
    waiting = "def f(x):\n    open(str(os.getpid()), 'w')\n    while os.listdir(): time.sleep(0.01)"
    with contextlib.closing(Sandbox(workers=1)) as sandbox, ThreadPoolExecutor() as threads:
        assert sandbox.run(job(f"def f(x): print({expected!r}); return {expected!r}", test)).solved
        running = threads.submit(sandbox.run, job(waiting, test))
        [flag] = wait_until(lambda: list(scratch_root.glob("*/*")))
        found = holds(flag.name, argument), holds(flag.name, expected)
        flag.unlink()
        assert (found, running.result().solved) == ((True, False), False)


@pytest.mark.parametrize("victim", range(3), ids=["supervisor", "forker", "checker"])
@pytest.mark.slow
def test_a_killed_worker_is_replaced(scratch_root, victim):
    others = descendants(os.getpid())
    with contextlib.closing(Sandbox(workers=1)) as sandbox:
        assert sandbox.run(job(CORRECT)).solved
        [supervisor] = [pid for pid in descendants(os.getpid()) - others if os.getsid(pid) == pid]
        members = [supervisor, *map(int, Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split())]
        everyone = descendants(supervisor)
        os.kill(members[victim], signal.SIGKILL)
        wait_until(lambda: not is_running(members[victim]))
        assert sandbox.run(job(CORRECT)).solved
    wait_until(lambda: not any(map(is_running, everyone)))
    assert list(scratch_root.iterdir()) == []


def test_a_failing_sandbox_gives_no_score_and_then_an_error(monkeypatch, make_task, environment):
    monkeypatch.setattr("shunt.envs.sandbox.pool.FAILURES_IN_A_ROW", 2)
    fatal = make_task("import os\nif f() == 1: os._exit(1)")  # takes the checker down
    assert environment.rewards([fatal], [CORRECT]) == [None]
    with pytest.raises(RunError, match="failed on 2 answers in a row"):
        environment.rewards([fatal], [CORRECT])
    assert environment.rewards([fatal], ["def f(): return 2"]) == [3.5]


@pytest.mark.parametrize(("library", "layer"), [("landlock", "Landlock"), ("pyseccomp", "seccomp")])
def test_a_missing_layer_is_named_and_needs_the_flag(tmp_path, monkeypatch, library, layer):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / f"{library}.py").write_text("raise RuntimeError('not on this system')")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    with pytest.raises(InputError, match=rf"lacks {layer} \([^)]*\), .* --unsafe-sandbox"):
        Sandbox()
    with contextlib.closing(Sandbox(unsafe=True)) as unsafe:
        assert unsafe.run(job(CORRECT)).solved


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_workers_outlast_ctrl_c_and_not_a_killed_trainer(scratch_root, number):
    script = """
import signal, sys
from shunt.envs.coding.environment import CodingEnvironment
from shunt.envs.coding.problems import coding_task
from shunt.core.data.files import read_tasks
signal.signal(signal.SIGINT, lambda *_: None)
tasks = read_tasks([{"prompt": "p", "tests": ["assert f() == 1"]}], make_task=coding_task)
with CodingEnvironment() as environment:
    print(environment.rewards(tasks, sys.argv[1:]))
"""
    answer = "import os, time\nos.fork() or time.sleep(600)\n"
    answer += "open('flag', 'w')\nwhile os.listdir(): time.sleep(0.01)\n"
    with subprocess.Popen(
        [sys.executable, "-c", script, answer + CORRECT],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        text=True,
    ) as trainer:
        [flag] = wait_until(lambda: list(scratch_root.glob("*/flag")))
        workers = descendants(trainer.pid)
        os.killpg(trainer.pid, number)  # as a terminal does
        if number == signal.SIGINT:
            flag.unlink()
        output = trainer.communicate(timeout=60)[0]
    assert output == ("[3.5]\n" if number == signal.SIGINT else "")
    assert len(workers) == 5
    wait_until(lambda: not any(map(is_running, workers)))
    assert list(scratch_root.iterdir()) == []
