import re
import subprocess
import sys

import numpy as np
import pytest
from meshwright.api import Generator
from meshwright.api.run_tool import run_tool
from support.decoders import WIDTH, byte_tokenizer, described, greedy, write_json, write_script
from support.mpi import launch, needs_mpi


def test_results_are_padded_after_a_row_has_ended(tmp_path, capsys):
    write_json(tmp_path / "generation_config.json", eos_token_id=9, pad_token_id=0)
    model, results = write_script(tmp_path / "m.onnx", [5, 6, 7, 9, 1]), tmp_path / "r.npz"
    prompts = ["--prompt-ids", "1", "--prompt-ids", "1,2,3"]
    assert run_tool([str(model), *prompts, "--max-new-tokens", "3", "-o", str(results)]) == 0
    out, err = capsys.readouterr()
    assert out == "5,6,7\n7,9\n"
    assert re.fullmatch(r"generated 5 tokens on 1 rank in \S+ s: \S+ tokens a second\n", err)
    found = np.load(results)
    assert found["tokens"].tolist() == found["logits"].argmax(2).tolist() == [[5, 6, 7], [7, 9, 0]]
    assert (found["lengths"].tolist(), found["logits"].shape) == ([3, 2], (2, 3, 300))


def test_text_and_chats_share_a_batch_and_need_no_torch(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    model = write_script(tmp_path / "m.onnx", tokenizer.encode("abcdefé.").ids)
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None, xdsl=None); "
        "from meshwright.api.launch import run_tool; run_tool()"
    )
    flags = "--chat 1 --prompt 1 --chat 1 --system 22 --system 4444 --stop ."
    command = [sys.executable, "-P", "-c", code, model, *flags.split()]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.stdout == "cdefé\nabcdefé\nefé\n", done.stderr


@pytest.mark.parametrize(
    "flags",
    ["--prompt-ids 1,x", "--prompt a --steps 2", "--prompt a --system b", "--prompt a --top-k 0"],
)
def test_bad_usage(flags):
    with pytest.raises(SystemExit, match="2"):
        run_tool(["m.onnx", *flags.split()])


def test_a_decoder_without_a_request_says_how_to_generate(tmp_path, capsys):
    assert run_tool([str(described(tmp_path, "audio").save(tmp_path / "m.onnx"))]) == 1
    assert "this model generates: give --prompt" in capsys.readouterr().err


@needs_mpi
def test_processes_sample_alike_and_one_prints(tmp_path):
    write_json(tmp_path / "config.json", decoder_start_token_id=2)
    model = described(tmp_path, "audio")
    model.run("tp-shard", ranks=2)
    plan, sound = model.save(tmp_path / "m.onnx"), np.zeros((2, 1, WIDTH), np.float32)
    np.savez(tmp_path / "in.npz", sound=sound)
    flags = "-m meshwright.api.run_tool m.plan.json --inputs in.npz --max-new-tokens 9 -o r.npz"

    done = launch(tmp_path, 2, f"{flags} --temperature 2 --seed 5".split())
    with Generator(plan) as generator:
        rows = generator.generate(inputs={"sound": sound}, max_new_tokens=9, temperature=2, seed=5)
    assert done.stdout.split() == [row.text for row in rows], done.stderr
    assert done.stderr.count("tokens a second") == 1

    assert launch(tmp_path, 2, f"{flags} --temperature 2".split()).returncode == 0
    found = np.load(tmp_path / "r.npz")
    _, scores = greedy([2, *found["tokens"][0, :-1]], 1)
    np.testing.assert_allclose(found["logits"][0, -1], scores[0], atol=1e-4)
