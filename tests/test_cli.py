import json
import re

import pytest
import torch
import transformers as hf

from fusedops.cli.inputs import read_texts
from fusedops.cli.main import main
from tests.rewrite.models import build, counts
from tests.tensors import need_attention


@pytest.fixture
def folder(tmp_path):
    torch.compiler.reset()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three"]
    build("bert", "cpu").save_pretrained(tmp_path / "model")
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.slow
def test_a_folder_and_a_text_file_as_json(folder, tmp_path, capsys):
    (tmp_path / "texts.txt").write_text("one two three\n\none\ntwo two\n")
    options = ["--text", str(tmp_path / "texts.txt"), "--batch", "2", "--dtype", "bf16", "--device", "cpu", "--json"]
    assert main([str(folder), *options]) == 0
    out, err = capsys.readouterr()
    results = json.loads(out)
    assert (results["batch"], results["length"], results["real_tokens"]) == (2, 5, 8)
    assert (results["dtype"], results["fused"], results["skipped"]) == ("bfloat16", counts("bert"), [])
    assert 0 < results["error"]["fusedops"] <= 2 * results["error"]["eager"]
    assert results["milliseconds"].keys() == {"eager", "inductor", "fusedops", "skip_padding"}
    assert results["error"]["skip_padding"] <= 2 * results["error"]["eager"]
    assert "Compiling with fusedops" in err


@pytest.mark.slow
@pytest.mark.hub
def test_the_default_model_and_text(capsys):
    torch.compiler.reset()
    assert main(["--batch", "3", "--device", "cpu"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"attention 6 0", "norm 13 0", "linear 6 0"} <= set(lines)
    assert lines[-2].startswith("fusedops") and float(lines[-2].split()[1]) < 1e-5
    assert re.match(r"fusedops, skip_padding \(\d+% real\)", lines[-1]) and float(lines[-1].split()[4]) < 1e-5


@pytest.mark.slow
def test_generate(folder, device, capsys):
    need_attention(device, torch.float32)
    build("llama", "cpu", auto=hf.AutoModelForCausalLM).save_pretrained(folder)
    assert main([str(folder), "--generate", "--batch", "2", "--dtype", "fp32", "--device", device, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results["agreement"] == dict.fromkeys(["eager", "inductor", "fusedops"], 1.0)
    assert results["fused"] == counts("llama") and min(results["tokens_a_second"].values()) > 0


@pytest.mark.parametrize("data", [b"a b\nc\n", b"a b\r\nc", b"a b\rc\r", b"\xef\xbb\xbfa b\n\n \t\n c \n"])
def test_line_ends_blank_lines_and_a_byte_order_mark(tmp_path, data):
    (tmp_path / "texts.txt").write_bytes(data)
    assert read_texts(tmp_path / "texts.txt", 9) == ["a b", "c"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "empty.txt"], "empty.txt holds no text"),
        (["--text", "utf16.txt"], "utf16.txt is not UTF-8"),
        (["--text", "missing.txt"], "cannot read missing.txt: No such file"),
        (["--text", "model"], "cannot read model: Is a directory"),
        (["--batch", "0"], "--batch is 0"),
        (["--device", "tpu"], "--device is 'tpu'"),
        (["--device", "cuda:99"], "torch sees"),
        (["./no such folder"], "cannot load './no such folder'"),
        (["."], "cannot load '.'"),
        (["model"], "no tokenizer files"),
        pytest.param(["sentence-transformers/no-such-model"], "cannot load", marks=pytest.mark.hub),
    ],
)
def test_a_mistake_gets_one_line(folder, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(folder.parent)
    (folder.parent / "empty.txt").write_text("\n  \n")
    (folder.parent / "utf16.txt").write_text("text", encoding="utf-16")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    capsys.readouterr()
    assert main(arguments) == 1
    out, err = capsys.readouterr()
    assert out == "" and len(err.splitlines()) == 1 and message in err
