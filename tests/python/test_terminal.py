"""`tinyfuse chat`, through pipes."""

import signal
import subprocess

import pytest
from serving import COMMAND, user, write_toy
from toy_tokenizer import load, write_checkpoint


@pytest.fixture
def toy(tmp_path):
    return write_toy(tmp_path / "toy")


@pytest.fixture
def model(toy):
    return load(toy)


def chat(folder, *flags):
    words = [*COMMAND, "chat", folder, "--weights", "random", "--device", "cpu", *flags]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(words, **pipes)


def test_chat_keeps_its_turns_until_they_are_cleared_or_too_long(toy, model):
    flags = ["--system", "s", "-n", "5", "--temperature", "0", "--max-context", "80"]
    printed, told = chat(toy, *flags).communicate(b"a\n\nb\n/clear\na\nb\nc\n" + b"d" * 80 + b"\n")
    messages, replies = [{"role": "system", "content": "s"}], []
    for line in "ab":
        replies.append(model.generate(messages=(messages := messages + user(line)), max_tokens=5))
        messages.append(replies[-1].message)
    assert printed.decode().startswith("".join(f"{each.text}\n" for each in replies * 2))
    assert told.count(b"[5 tokens, ") == told.count(b" tokens a second, cut at the limit]") == 5
    assert b"oldest turns are forgotten" in told and b"leave room for an answer" in told


def test_ctrl_c_stops_an_answer_and_not_the_chat(tmp_path):
    process = chat(write_toy(tmp_path, eos_token_id=999, max_position_embeddings=65536))
    for _ in range(2):
        process.stdin.write(b"a\n")
        process.stdin.flush()
        while not process.stdout.read1().strip():
            pass
        process.send_signal(signal.SIGINT)
        assert process.stderr.readline().endswith(b"stopped]\n")
        process.stdout.read1()
    process.communicate()
    assert process.returncode == 0


def test_chat_ends_quietly_at_exit_or_a_closed_pipe(toy):
    assert chat(toy).communicate(b"/exit\na\n") == (b"", b"")
    process = chat(toy, "-n", "5")
    process.stdout.close()
    assert (process.communicate(b"a\n")[1], process.returncode) == (b"", 0)


def test_chat_needs_a_template(tmp_path):
    process = chat(write_checkpoint(tmp_path, {}))
    assert b"error: the model has no chat template" in process.communicate(b"a\n")[1]
    assert process.returncode == 1


def test_generate_suggests_chat_where_a_chat_model_ends_at_once(model, tmp_path):
    folder = write_toy(tmp_path, eos_token_id=model.generate("a", max_tokens=1).tokens[0])
    words = [*COMMAND, "generate", folder, "a", "--weights", "random", "--device", "cpu"]
    assert b"try `tinyfuse chat" in subprocess.run(words, capture_output=True, check=True).stderr
    (folder / "chat_template.jinja").unlink()
    assert subprocess.run(words, capture_output=True, check=True).stderr == b""
