"""The example, on a tiny model of the same kind."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "finetune_distilgpt2.py")
VERSE = "\x1b[2Jé owl\nwent to sea\n" * 20


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    hf.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(vocab_size=len(tokens), n_embd=32, n_layer=2, n_head=2, **ends)
    torch.manual_seed(0)
    hf.GPT2LMHeadModel(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def main():
    verbosity = hf.logging.get_verbosity()
    yield runpy.run_path(EXAMPLE)["main"]
    hf.logging.set_verbosity(verbosity)


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_two_stages_on_a_windows_file_learn_what_one_does_on_a_clean_one(
    tiny, main, tmp_path, capsys
):
    def arguments(name, **saving):
        (text := tmp_path / f"{name}.txt").write_text(VERSE, **saving)
        return [*map(str, [text, "--model", tiny, "--output", tmp_path / name, "--steps", 10])]

    launcher = [sys.executable, "-m", "stagewire", "run", "--nproc-per-node", "2", EXAMPLE]
    windows = arguments("split", encoding="utf-8-sig", newline="\r\n")
    split = subprocess.run([*launcher, *windows], capture_output=True, text=True, timeout=110)
    assert split.returncode == 0, split.stderr
    main(arguments("alone", encoding="utf-8"))

    first, last = losses(split.stdout)
    assert last < first - 0.05
    assert losses(capsys.readouterr().out) == pytest.approx([first, last], abs=2e-3)
    assert " [2Jé o" in split.stdout
    assert "\x1b[2J" not in split.stdout
    tuned, alone, untuned = (
        hf.AutoModelForCausalLM.from_pretrained(path).lm_head.weight
        for path in (tmp_path / "split", tmp_path / "alone", tiny)
    )
    torch.testing.assert_close(tuned, alone, rtol=0, atol=1e-4)
    assert (tuned - untuned).abs().max() > 5e-4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "only 0 tokens"),
        (b"\xef\xbb\xbfshort\r\n", "only 6 tokens; training needs 64"),
        (VERSE.encode("utf-16"), "is not UTF-8 text"),
        (None, "cannot read"),
    ],
    ids=["empty", "short", "utf-16", "missing"],
)
def test_an_unusable_text_gets_a_reason(tiny, main, tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        main([str(tmp_path / "text"), "--model", str(tiny)])
    assert message in capsys.readouterr().err
